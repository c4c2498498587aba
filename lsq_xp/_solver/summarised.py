"""Solving reduced rows as the ladder would solve the rows that they stand for."""

from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array, Options, Problem, Solution, tree_map
from lsq_xp._solver import ladder
from lsq_xp._solver.arrays import nonzero, norm
from lsq_xp._solver.limits import RANK_CUTOFF, epsilon
from lsq_xp._solver.reduction import Reduced, as_problem
from lsq_xp._solver.statistics import with_more_rows
from lsq_xp._status import OK, RANK_DEFICIENT

# The rounding of this many additions in a row stays under the usual cut-off of rank.
HARMLESS_DEPTH = 16


def solve(
    backend: Backend, options: Options, reduced: Reduced, alpha: Array | None, count: Array,
    rows: Array, depth: Array,
) -> Solution:  # fmt: skip
    """`count` of the `rows` were usable, and `depth` additions followed one another."""
    xp, columns, x_shift = backend.xp, reduced.a.shape[-1] - 1, reduced.x_shift
    X, y, weights, _ = as_problem(backend, reduced)
    X = _without_drift(backend, options, X if options.intercept else X + x_shift, depth)

    def fit(X: Array, y: Array) -> Solution:
        X, y = (backend.asarray(array, options.dtype) for array in (X, y))
        return ladder.solve(backend, options._replace(route="qr"), Problem(X, y, weights, alpha))

    # Rank is decided in the data's own place, as `lstsq` decides it. At full rank, the rows about
    # their shifts give the digits that adding those back has rounded away.
    solution = fit(X + x_shift if options.intercept else X, y + reduced.y_shift)
    if options.intercept:
        near, full = fit(backend.after(solution.coef, X), y), solution.rank == columns
        level = (
            near.intercept
            + reduced.y_shift
            - backend.matmul(x_shift, backend.cast(near.coef, x_shift.dtype))
        )
        near = near._replace(intercept=backend.cast(level, options.dtype))
        if near.stats is not None and solution.stats is not None:
            own = solution.stats.intercept_stderr / nonzero(backend, solution.stats.sigma)
            near = near._replace(stats=near.stats._replace(intercept_stderr=own * near.stats.sigma))
        solution = tree_map(lambda a, b: xp.where(full, a, b), near, solution)

    independent = backend.cast(solution.rank, count.dtype) + int(options.intercept) == count
    wide = (solution.status == RANK_DEFICIENT) & (rows < columns) & independent
    stats = solution.stats
    if stats is not None:
        stats = with_more_rows(
            backend, options, stats, backend.cast(count - X.shape[-2], stats.dof.dtype)
        )
    return solution._replace(status=xp.where(wide, OK, solution.status), stats=stats)


def _without_drift(backend: Backend, options: Options, X: Array, depth: Array) -> Array:
    """Each addition rounds, so exactly dependent columns drift apart as the root of their number.

    What lies within that drift of a dependence is removed, so that the ladder still finds it.
    """
    xp, eps = backend.xp, epsilon(backend.xp.finfo(X.dtype).bits)
    finite = xp.all(xp.isfinite(X), axis=(-2, -1), keepdims=True)
    drifts = finite & (depth > HARMLESS_DEPTH) & (eps >= epsilon(options.bits))

    def cleaned() -> Array:
        own = xp.where(finite, X, 0.0)
        if options.intercept:
            own = own - backend.total(own) / X.shape[-2]
        scale = nonzero(backend, norm(backend, own))
        _, values, vh = backend.svd(backend.triangle(own / scale))
        limit = RANK_CUTOFF * eps * xp.sqrt(backend.cast(depth, values.dtype) / HARMLESS_DEPTH)
        null = xp.where(values[..., None] <= limit * values[..., :1, None], vh, 0.0)
        return (
            X - backend.multiply(backend.multiply(own / scale, backend.adjoint(null)), null) * scale
        )

    return backend.when(drifts, cleaned, X)
