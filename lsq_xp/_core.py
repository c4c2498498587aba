"""From checked arrays of any batch shape to a `LinearFit`. This is the part that JAX compiles."""

from typing import Any

from lsq_xp._backends.base import Backend
from lsq_xp._layout import Layout, with_axes
from lsq_xp._problem import Array, Options, Problem, tree_map
from lsq_xp._results import LinearFit, Stats
from lsq_xp._solver import ladder


def fit_linear(
    backend: Backend, options: Options, many: bool, split: bool, X: Array, y: Array,
    weights: Array | None, alpha: Array | None, present: Array | None,
) -> LinearFit:  # fmt: skip
    """Solve the problems of `lstsq`.

    `many` says that y has an axis of targets, and `split` that its targets differ in which rows are
    missing. `present` is false where y is masked, and is shaped like it.
    """
    xp = backend.xp
    real_dtype = backend.floating(options.bits)
    X, y = backend.asarray(X, options.dtype), backend.asarray(y, options.dtype)
    weights, alpha = tree_map(lambda a: backend.asarray(a, real_dtype), (weights, alpha))
    problem, present = arrange(many, split, X, y, weights, alpha, present)
    if present is not None:
        problem = problem._replace(weights=only_where(backend, present, problem.weights))
    axes = problem.X.ndim
    empty = any(0 in array.shape for array in problem if array is not None)
    fields, stats = (_solve_empty if empty else _solve)(backend, options, problem, split)

    def finish(array: Array) -> Array:
        if many and not split:
            return array
        return xp.moveaxis(array[..., 0], axes - 3, -1) if many else array[..., 0]

    coef, intercept, rank, status = tree_map(finish, fields)
    stats = Stats(*tree_map(finish, stats)) if options.stats else None
    return LinearFit(coef, intercept, rank, status, stats, options.method, many)


def arrange(
    many: bool, split: bool, X: Array, y: Array, weights: Array | None, alpha: Array | None,
    present: Array | None,
) -> tuple[Problem, Array | None]:  # fmt: skip
    """Give all the arrays the same batch axes, followed by the two of a matrix."""
    if not many:
        y, present = tree_map(lambda a: a[..., None], (y, present))
    weights = None if weights is None else weights[..., None]
    alpha = None if alpha is None else alpha[..., None, None]
    if split and many:  # each target becomes a problem of its own
        X, weights, alpha = tree_map(lambda a: a[..., None, :, :], (X, weights, alpha))
        y, present = tree_map(lambda a: a.mT[..., None], (y, present))
    problem = Problem(X, y, weights, alpha)
    axes = max(array.ndim for array in problem if array is not None)
    return tree_map(lambda array: with_axes(array, axes), (problem, present))


def only_where(backend: Backend, present: Array, weights: Array | None) -> Array:
    """The weights, made zero where `present` is. A negative one stays, so that it is noticed."""
    if weights is None:
        return present
    return backend.xp.where((present != 0) | (weights < 0), weights, 0)


def _solve(backend: Backend, options: Options, problem: Problem, split: bool) -> tuple[Any, Any]:
    """The arrays of `LinearFit` and of `Stats`, each with a last axis of targets."""
    layout = Layout(backend.xp, problem, separate=split)
    folded = tree_map(layout.fold, problem)
    solution = ladder.solve(backend, options, folded)
    (coef, *scalars), stats = tree_map(layout.unfold, (solution[:4], solution.stats))
    fields = coef, *(array[..., 0, :] for array in scalars)
    if stats is None:
        return fields, None
    *scalars, cov, stderr, intercept_stderr = stats
    cov = backend.xp.reshape(cov, (*coef.shape[:-1], *coef.shape[-2:]))
    *scalars, intercept_stderr = tree_map(
        lambda array: array[..., 0, :], (*scalars, intercept_stderr)
    )
    return fields, (*scalars, cov, stderr, intercept_stderr)


def _solve_empty(
    backend: Backend, options: Options, problem: Problem, split: bool
) -> tuple[Any, Any]:
    """Solve with zeros along each empty axis, and cut the results back."""
    real_dtype = backend.floating(options.bits)
    rows, columns = problem.X.shape[-2:]
    shapes = [array.shape[:-2] for array in problem if array is not None]
    batch = [slice(0 if 0 in lengths else None) for lengths in zip(*shapes, strict=True)]
    padded = tree_map(
        lambda a: backend.full(tuple(n or 1 for n in a.shape), 0, a.dtype) if 0 in a.shape else a,
        problem,
    )
    ones = (1,) * problem.X.ndim
    if not rows:
        padded = padded._replace(weights=backend.full(ones, 0.0, real_dtype))
    if not columns:  # a penalty holds the column of zeros at zero
        alpha = backend.full(ones, 1.0, real_dtype)
        padded = padded._replace(alpha=alpha if padded.alpha is None else alpha + padded.alpha)
    (coef, intercept, rank, status), stats = _solve(backend, options, padded, split)

    def cut(array: Array) -> Array:
        features = (slice(columns),) * (array.ndim - len(batch) - 1)
        return array[(*batch, *features, slice(problem.y.shape[-1]))]

    return tree_map(cut, ((coef, intercept, rank * min(columns, 1), status), stats))
