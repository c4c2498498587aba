"""A `Design` whose passes over the data are made by the sweep kernel, with no copy."""

from functools import cached_property

from lsq_xp._backends.numpy_ import NumpyBackend
from lsq_xp._fused.sweep_driver import Pass, Totals, run_sweep
from lsq_xp._problem import Array, Options, Problem
from lsq_xp._solver.design import Design, Moments
from lsq_xp._solver.limits import gram_limits, in_range


class SweepDesign(Design):
    """It works in double precision, whatever the data's."""

    backend: NumpyBackend

    def __init__(self, backend: NumpyBackend, options: Options, problem: Problem) -> None:
        super().__init__(backend, options, problem, 64)

    def _sweep(self, shifts: tuple[Array, Array], coef: Array | None, **flags: bool) -> Totals:
        arrays = Pass(*self.problem[:3], *shifts, coef)
        totals = run_sweep(arrays, self.backend.threads, omit=self.options.omit, **flags)
        self.count = totals.magnitude[..., -1:].astype(self.xp.int32)
        return totals

    def _in_range(self, square: Array) -> Array:
        return in_range(square, gram_limits(64, 64, 0.0, inverse=False))

    @cached_property
    def _weighted_sums(self) -> Array:
        """Of each column of X and y, and of ones."""
        width = self.columns + self.problem.y.shape[-1]
        return self._sweep((None, None), None, with_means=True).products[..., -1:, : width + 1]

    @cached_property
    def _sums_hold(self) -> bool:
        """False for bad data and extreme magnitudes, which the portable code tells apart."""
        sums = self._weighted_sums
        return self.backend.certainly(self.xp.isfinite(sums) & self._in_range(sums[..., -1:]))

    @cached_property
    def weight_root(self) -> Array:
        return (
            self.xp.sqrt(self._weighted_sums[..., -1:]) if self._sums_hold else super().weight_root
        )

    @cached_property
    def means(self) -> tuple[Array, Array]:
        if not self._sums_hold:
            return super().means
        means = self._weighted_sums[..., :-1] / self._weighted_sums[..., -1:]
        return means[..., : self.columns], means[..., self.columns :]

    def _moments(self, shifts: tuple[Array, Array], coef: Array | None, gram: bool) -> Moments:
        totals = self._sweep(shifts, coef, gram=gram)
        rows, width = totals.products[..., :-1, :], self.columns + self.problem.y.shape[-1]
        return Moments(
            gram=totals.gram,
            gradient=rows[..., : self.columns].mT,
            misfit=self.xp.linalg.diagonal(rows[..., self.columns : width])[..., None, :],
            level=None if shifts[0] is None else rows[..., None, :, width],
            magnitude=totals.magnitude[..., :-1],
        )

    def moments(self, coef: Array | None = None, *, gram: bool = False) -> Moments:
        return self._moments(self.shifts, coef, gram)

    def projected_gram(self, factor: Array) -> Array:
        # Squaring loses nothing here, as this design serves only the Gram rung.
        return self.backend.inner(factor, self.backend.matmul(self.moments(gram=True).gram, factor))

    def residual_norm(self, coef: Array | None, *, centre: bool) -> Array:
        moments = self._moments(self.means if centre else (None, None), coef, False)
        if not self.backend.certainly(
            self._in_range(moments.misfit) | (moments.magnitude + moments.misfit == 0)
        ):
            return super().residual_norm(coef, centre=centre)
        size = self.xp.sqrt(moments.misfit)
        return self.less_level(size, moments.level / self.weight_root) if centre else size
