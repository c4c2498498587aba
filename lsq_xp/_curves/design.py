"""What the curves that are linear in their parameters share: from x to a design, and its solve."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

from array_api_compat import array_namespace

from lsq_xp._backends.base import Backend
from lsq_xp._batch import Batch
from lsq_xp._curves.series import Samples, SeriesFit
from lsq_xp._fused.scope import LONGEST
from lsq_xp._problem import (
    Array,
    Embedded,
    Options,
    Problem,
    Solution,
    batch_shape,
    leaves,
    tree_map,
)
from lsq_xp._results import Stats
from lsq_xp._solver import ladder
from lsq_xp._solver.arrays import padded, real
from lsq_xp._solver.design import Design

T = TypeVar("T")
# One series with more samples than this is embedded a block at a time. The kernels for batches,
# which read a design whole, stop well short of it.
LONG = 4 * LONGEST
# Of its design, this many elements are kept between passes, and the rest is made again.
KEPT = 2**23
# A group of designs is this many pieces, which repays a call to a kernel.
GROUPED = 2
# A variance under this many eps of its terms has fewer than two digits left.
CANCELLED = 128
FEW = 64


@dataclass(frozen=True, repr=False, eq=False)
class CoefficientFit(SeriesFit):
    coef: Array
    rank: Array
    status: Array
    stats: Stats | None

    def _values(self) -> Array:
        return self.coef

    def predict_stderr(self, x: Any) -> Array:
        """The standard error of `predict(x)`, for a fit made with ``stats=True``.

        For that of a new observation of weight one, take its `hypot` with ``stats.sigma``.

        Parameters
        ----------
        x : array
            As in `predict`.

        Returns
        -------
        array
            NaN where the covariance is, or where its terms cancel down to their rounding.
        """
        if self.stats is None:
            raise ValueError("predict_stderr needs a fit that was made with stats=True")
        cov = self._covariance(self.stats)
        xp, variance, size = array_namespace(cov), 0.0, 0.0
        for j in range(cov.shape[-1]):  # each column of the covariance is a curve too
            error = xp.sqrt(xp.abs(cov[..., j, j : j + 1]))
            alone = xp.concat([error * float(i == j) for i in range(cov.shape[-1])], axis=-1)
            term = self._having(xp.astype(alone, cov.dtype)).predict(x)
            others = self._having(cov[..., j] / xp.where(error == 0, 1.0, error)).predict(x)
            variance, size = variance + _real_product(others, term), size + abs(term)
        xp = array_namespace(variance)
        lost = variance < CANCELLED * xp.finfo(cov.dtype).eps * size**2
        return xp.sqrt(xp.where(lost, xp.nan, variance))

    def _covariance(self, stats: Stats) -> Array:
        """Of the coefficients that `predict` uses."""
        return stats.cov

    def _having(self, coef: Array) -> Self:
        """The same curves, with these in their place."""
        return replace(self, coef=coef)


def _real_product(a: Array, b: Array) -> Array:
    xp = array_namespace(a)
    return xp.real(a * xp.conj(b)) if xp.isdtype(a.dtype, "complex floating") else a * b


def fields(batch: Batch, samples: Samples, solution: Solution) -> dict[str, Any]:
    """Those of a `CoefficientFit`."""
    return {
        "coef": batch.vectors(solution.coef),
        "rank": batch.scalars(solution.rank),
        "status": batch.scalars(solution.status),
        "stats": batch.stats(solution.stats, solution.coef.shape[-2]),
        "_axis": samples.axis,
        "_dated": int(samples.kind),
    }


def guarded(backend: Backend, embed: Callable[..., Array], x: Array, *others: Any) -> Array:
    """An embedding, whose row is NaN or infinite just where x is."""
    xp, x = backend.xp, real(backend, x)
    finite = xp.isfinite(x)
    if backend.certainly(finite):
        return embed(x, *others)
    return xp.where(finite, embed(xp.where(finite, x, 0.0), *others), backend.constant(x))


def streams(backend: Backend, problem: Problem, *others: Array | None) -> bool:
    single = tuple(problem.X.shape[:2]) == (1, 1) and problem.X.shape[-2] > LONG
    return single and not backend.differentiates(leaves((problem, others)))


def solve_embedded(
    backend: Backend, options: Options, embed: Callable[..., Array], problem: Problem,
    low: Array | None, *settings: Array,
) -> Solution:  # fmt: skip
    """Fit `embed(x, low)`, which also depends on `settings`, where `problem.X` holds x."""

    def design(x: Array, low: Array | None) -> Array:
        return backend.cast(guarded(backend, embed, x, low), options.dtype)

    if streams(backend, problem, low, *settings):
        X = Embedded(design, problem.X, low, room=0 if backend.compiles else KEPT)
        return ladder.solve(backend, options, problem._replace(X=X))
    problem = problem._replace(X=design(problem.X, low))
    rows, columns = problem.X.shape[-2:]
    if rows < columns:  # too few points leave a curve undetermined, as absent rows would
        ones = backend.full((1, 1, rows, 1), 1.0, backend.floating(options.bits))
        weights = ones if problem.weights is None else problem.weights
        X, y, weights = (padded(backend, a, columns) for a in (*problem[:2], weights))
        problem = Problem(X, y, weights, problem.alpha)
    return ladder.solve(backend, options, problem)


def in_groups(
    backend: Backend, solve: Callable[[Any], T], inputs: tuple[Any, ...], columns: int
) -> T:
    """Where each series has an x of its own, make and solve the designs of a few at a time."""
    designs, _, rows, _ = inputs[0].shape
    if designs == 1:
        return solve(inputs)
    return backend.in_pieces(solve, inputs, GROUPED * backend.piece // (rows * columns))


def extent(backend: Backend, x: Array, usable: Array | None) -> tuple[Array, Array]:
    """The middle of the finite, usable x, and half their range, or one if that is zero."""
    xp, x = backend.xp, backend.constant(x)
    least, most = xp.min(x, axis=-2, keepdims=True), xp.max(x, axis=-2, keepdims=True)
    if usable is not None or not backend.certainly(xp.isfinite(most - least)):
        counted = xp.isfinite(x) if usable is None else xp.isfinite(x) & usable
        least = xp.min(xp.where(counted, x, xp.inf), axis=-2, keepdims=True)
        most = xp.max(xp.where(counted, x, -xp.inf), axis=-2, keepdims=True)
    middle, half = xp.where(most >= least, most / 2 + least / 2, 0.0), most / 2 - least / 2
    return middle, xp.where(half > 0, half, 1.0)


def used_rows(backend: Backend, options: Options, problem: Problem) -> Array | None:
    """For each x, the rows that any of its series can use, or `None` if that is all of them."""
    xp, sharers = backend.xp, batch_shape(problem)[1]

    def among(count: int) -> Array | None:
        some = tree_map(lambda a: a if a.shape[1] <= count else a[:, :count, ...], problem)
        usable = Design(backend, options, some, options.bits).usable
        usable = None if usable is None else xp.any(usable, axis=1, keepdims=True)
        return None if usable is None or backend.certainly(usable) else usable

    # A few series usually cover every row between them.
    return None if sharers > FEW and among(FEW) is None else among(sharers)


def frame_of(backend: Backend, options: Options, problem: Problem, low: Array | None) -> Array:
    """For each x, a column that covers its usable rows: a centre in two parts, and a half-width."""
    xp, x = backend.xp, real(backend, backend.cast(problem.X, options.dtype))
    usable = used_rows(backend, options, problem)
    centre, half = extent(backend, x, usable)
    nudge = xp.zeros_like(centre)
    if low is not None:
        nudge, half = extent(backend, (x - centre) + low, usable)
    return xp.concat([centre, nudge, half], axis=-2)


def in_frame(frame: Array, x: Array, low: Array | None) -> Array:
    """x, moved and scaled so that the frame is [-1, 1]."""
    moved = x - frame[..., :1, :]
    moved = moved - frame[..., 1:2, :] if low is None else (moved + low) - frame[..., 1:2, :]
    return moved / frame[..., 2:, :]
