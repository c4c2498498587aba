"""A `Design` whose passes over the data are made by the sweep kernel, with no copy."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lsq_xp import _threads
from lsq_xp._backends.base import Backend
from lsq_xp._fused.algebra import STRETCH
from lsq_xp._fused.lanes import WIDTH
from lsq_xp._fused.memory import Plan, point, readable
from lsq_xp._fused.sweep import sweep
from lsq_xp._problem import Array, Options, Problem, tree_map
from lsq_xp._solver.design import Design, Moments
from lsq_xp._solver.limits import gram_limits, in_range

# A task is this many elements, but no more stretches than can be added up without losing digits.
TASK = 2**20
MOST_STRETCHES = 128
# Vectors in a panel that fits the first-level cache.
PANEL = 600


class Totals(NamedTuple):
    gram: Array
    products: Array  # of each residual, and then the roots, with the features, residuals and roots
    magnitude: Array  # of each target, and then the count of usable rows


class SweepDesign(Design):
    """It works in double precision, whatever the data's."""

    def __init__(self, backend: Backend, options: Options, problem: Problem) -> None:
        super().__init__(backend, options, problem, 64)
        self.width = self.columns + problem.y.shape[-1]

    def _sweep(self, shifts: tuple[Array, Array], coef: Array | None, **flags: bool) -> Totals:
        backend, columns, width = self.backend, self.columns, self.width
        targets = width - columns
        rows = min(STRETCH, max(32, PANEL // (width + 1) // 8 * 8))
        flags |= {"omit": self.options.omit, "centre": shifts[0] is not None, "with_coef": coef is not None}
        plan = Plan(rows, columns, targets, columns, **flags)
        size = WIDTH * rows * min(MOST_STRETCHES, -(-TASK // (WIDTH * rows * width)))
        arrays = tree_map(backend.host_view, (*self.problem[:3], *shifts, coef))
        starts = range(0, self.rows, size)

        def start() -> Callable[[tuple[int, int, int]], np.ndarray]:
            job, scratch = plan.start()
            area = {name: scratch[place] for name, place in plan.areas.items()}
            solution = area["solution"][: targets * plan.pitch].reshape(targets, -1, WIDTH)
            gram = area["gram"][: columns * plan.gram_pitch]
            sums = area["gradient"][: (targets + 1) * plan.pitch]

            def work(task: tuple[int, int, int]) -> np.ndarray:
                p, q, first = task
                *data, x_shift, y_shift, guess = tree_map(lambda a: a[p % len(a), q % a.shape[1]], arrays)
                held = [None if a is None else readable(a[None, first : first + size]) for a in data]
                for name, array in zip(("X", "y", "weights"), held, strict=True):
                    if array is not None:
                        point(job, name, array)
                if x_shift is not None:
                    area["mean"][:columns], area["mean"][columns:width] = x_shift.T, y_shift.T
                if guess is not None:
                    solution[:, :columns] = guess.T[..., None]
                sweep(job, scratch.ctypes.data, 0, min(size, self.rows - first))
                return np.concatenate([gram, sums, area["raw"][: targets + 1]]) @ np.ones(WIDTH)

            return work

        tasks = [(p, q, first) for p, q in np.ndindex(self.batch) for first in starts]
        parts = np.reshape(_threads.run(start, tasks, backend.threads()), (*self.batch, len(starts), -1))
        # NumPy sums pairwise along a contiguous axis.
        total = np.ascontiguousarray(parts.mT).sum(axis=-1)
        gram, sums, magnitude = np.split(total, [columns * plan.gram_pitch, -targets - 1], axis=-1)
        gram = np.tril(gram.reshape(*self.batch, columns, -1)[..., :columns])
        sums = sums.reshape(*self.batch, targets + 1, -1)
        totals = Totals(gram + np.tril(gram, -1).mT, sums, magnitude[..., None, :])
        self.count = backend.from_host(totals.magnitude[..., -1:].astype(np.int32))
        return tree_map(backend.from_host, totals)  # type: ignore[no-any-return]

    @cached_property
    def _weighted_sums(self) -> Array:
        return self._sweep((None, None), None, with_means=True).products[..., -1:, : self.width + 1]

    @cached_property
    def weight_root(self) -> Array:
        return self.xp.sqrt(self._weighted_sums[..., -1:])

    @cached_property
    def means(self) -> tuple[Array, Array]:
        means = self._weighted_sums[..., :-1] / self._weighted_sums[..., -1:]
        if not self.backend.certainly(self.xp.isfinite(means) & self._in_range(self.weight_root**2)):
            return self._average(self.roots)  # bad data, or sums out of range
        return means[..., : self.columns], means[..., self.columns :]

    def _in_range(self, square: Array) -> Array:
        return in_range(square, gram_limits(64, 64, 0.0, inverse=False))

    def _moments(self, shifts: tuple[Array, Array], coef: Array | None, gram: bool) -> Moments:
        totals = self._sweep(shifts, coef, with_gram=gram)
        rows = totals.products[..., :-1, :]
        return Moments(
            gram=totals.gram,
            gradient=rows[..., : self.columns].mT,
            misfit=self.xp.linalg.diagonal(rows[..., self.columns : self.width])[..., None, :],
            level=None if shifts[0] is None else rows[..., None, :, self.width],
            magnitude=totals.magnitude[..., :-1],
        )

    def moments(self, coef: Array | None = None, *, gram: bool = False) -> Moments:
        return self._moments(self.shifts, coef, gram)

    def residual_norm(self, coef: Array | None, *, centre: bool) -> Array:
        moments = self._moments(self.means if centre else (None, None), coef, False)
        if not self.backend.certainly(self._in_range(moments.misfit) | (moments.misfit == 0)):
            return super().residual_norm(coef, centre=centre)
        size = self.xp.sqrt(moments.misfit)
        return self.less_level(size, moments.level / self.weight_root) if centre else size
