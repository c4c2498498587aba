"""`ridge_cv`: choosing an alpha by its cross-validated error, and fitting with it."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from lsq_xp import _checks, _labels
from lsq_xp._backends.base import Backend
from lsq_xp._batch import Batch, one_by_one
from lsq_xp._call import Call
from lsq_xp._core import linear_fields
from lsq_xp._cv.errors import mean_errors, smooth_errors
from lsq_xp._cv.folds import Folds, Group, group_alphas, read_folds
from lsq_xp._cv.held import Held
from lsq_xp._cv.shortcuts import target_block
from lsq_xp._problem import Array, Options, Problem, Solution, tree_map
from lsq_xp._results import LinearFit
from lsq_xp._solver import ladder


@dataclass(frozen=True, repr=False, eq=False)
class RidgeCVFit(LinearFit):
    """The result of `ridge_cv`: a `LinearFit` with two more fields.

    Attributes
    ----------
    alpha : array, shape (...), or (..., K) with `alpha_per_target`
        The first of the alphas with the least error, or NaN if none has an error.
    cv_error : array, shape (..., A) or (..., A, K)
        The squared error of the held-out rows, as a weighted mean over all rows.
    """

    alpha: Array
    cv_error: Array


def ridge_cv(
    X: Any, y: Any, alphas: Any, *, cv: Any = None, alpha_per_target: bool = False,
    weights: Any = None, intercept: bool = False, nan_policy: str = "propagate",
    rcond: float | None = None, stats: bool = False,
) -> RidgeCVFit:  # fmt: skip
    """Fit ridge regressions, each with the alpha that predicts held-out rows best.

    Parameters
    ----------
    X : array, shape (..., N, M)
    y : array, shape (..., N) or (..., N, K)
    alphas : array, shape (A,)
        The penalties to try, zero or more.
    cv : None, int or array of shape (N,)
        Exact leave-one-out, a number of consecutive folds, or each row's fold label.
    alpha_per_target : bool
        Choose for each of K targets alone, and not by the sum of their errors.
    weights, intercept, nan_policy, rcond, stats
        As in `lstsq`. The statistics take no account of the choice.

    Returns
    -------
    RidgeCVFit

    Examples
    --------
    >>> import lsq_xp as lsq
    >>> fit = lsq.ridge_cv([[0], [1], [2], [3]], [1, 3, 5, 8], [0, 1], intercept=True)
    >>> float(fit.alpha), fit.cv_error.round(4)
    (0.0, array([0.4478, 1.6751]))
    """
    _checks.given(alphas=alphas)
    call = Call(
        X, y, weights=weights, intercept=intercept, nan_policy=nan_policy, rcond=rcond, stats=stats,
        alphas=alphas,
    )  # fmt: skip
    backend, options, given = call.backend, call.options, call.arguments.arrays["alphas"]
    if given.ndim != 1 or not given.shape[0] or "alphas" in call.arguments.masks:
        raise ValueError(
            f"alphas must be a list of the penalties to try, of shape (A,) with no gap, got shape "
            f"{tuple(given.shape)}. For one penalty, use lstsq(X, y, alpha=...)."
        )
    alphas, groups = call.arguments.convert("alphas", backend.floating(options.bits)), None
    if isinstance(given, np.ndarray) or backend.concrete(given):
        with backend.context():
            values = np.array(backend.listed(given), f"float{options.bits}").tolist()
        if wrong := [alpha for alpha in values if not 0 <= alpha < math.inf]:
            raise ValueError(f"alphas must be finite and zero or more, got {wrong[0]}")
        groups = group_alphas(values, backend.worker().careful_bits(options.bits))
    call.plan()  # which refuses what cannot fit in memory
    folds, each = read_folds(cv, call.rows), _checks.flag("alpha_per_target", alpha_per_target)
    arrays = call.arrays()
    static = options, call.many, call.splits(), folds, groups, each and call.many
    fit = backend.run(_fit, static, (1, *call.core), alphas, *arrays)
    call.report(fit.status)
    return _labels.remembering(fit, X)


def _fit(
    backend: Backend, options: Options, many: bool, split: bool, folds: Folds,
    groups: tuple[Group, ...] | None, each: bool, alphas: Array, X: Array, *arrays: Array,
) -> RidgeCVFit:  # fmt: skip
    xp, batch = backend.xp, Batch.of(backend, options, many, split, X, *arrays)
    problem, bits = batch.problem, backend.careful_bits(options.bits)
    alphas = backend.cast(alphas, backend.floating(options.bits))
    if problem.alpha is not None:  # a design with no columns is held at zero by any penalty
        problem, alphas, groups = problem._replace(alpha=None), alphas + 1, None
    path = xp.reshape(alphas, (1, -1, 1, 1))

    def hold(piece: Problem) -> Held:
        return Held(backend, options, tree_map(backend.constant, piece), bits)

    # One problem is held once, for its errors and for its final fit.
    alone = batch.shape == (1, 1) and not backend.differentiates((*problem, path))
    held = hold(problem) if alone else None

    def errors_of(piece: Problem) -> Array:
        errors = mean_errors(held or hold(piece), folds, groups, backend.constant(path))
        smooth = partial(smooth_errors, backend, options, folds)
        return xp.permute_dims(backend.with_derivative(errors, smooth, piece, path), (0, 2, 1, 3))

    (rows, columns), count = problem.X.shape[-2:], alphas.shape[0]
    size = backend.block() // (rows * (columns + problem.y.shape[-1] + count))
    errors = backend.in_pieces(partial(one_by_one, backend, errors_of), problem, size)

    index = _choose(batch, backend.constant(errors), each)
    chosen = xp.reshape(xp.take(alphas, xp.reshape(index, (-1,))), index.shape)
    problem = problem._replace(X=backend.after(errors, problem.X))
    solve = partial(_solve, backend, options, problem, held)
    if problem.y.shape[-1] == (1 if each else batch.layout.targets):
        solution = solve(problem.y, chosen[..., :1])
    elif batch.shape == (1, 1) and backend.concrete(index):
        solution = _by_groups(backend, solve, problem.y, path, index[0, 0, 0, :])
    else:
        size = backend.block() // (math.prod(batch.shape) * count * (rows + columns))
        along = partial(_along_path, backend, options, problem, path)
        solution = backend.in_blocks(along, (problem.y, index), -1, max(size, min(rows, columns)))

    scored = ~xp.all(xp.isnan(errors), axis=-2, keepdims=True)
    alpha, scored = batch.scalars(chosen), batch.scalars(scored)
    if many and not each:
        alpha = alpha[..., 0] if alpha.shape[-1] else xp.sum(alpha, axis=-1)
        scored = xp.any(scored, axis=-1)
    alpha = xp.where(scored, alpha, xp.nan)
    fields = linear_fields(batch, options, solution, X.shape[-1])
    return RidgeCVFit(*fields, alpha, batch.vectors(errors))  # type: ignore[call-arg]


def _choose(batch: Batch, errors: Array, each: bool) -> Array:
    """The index of each target's alpha, (P, Q, 1, K). A target with bad data has no say."""
    xp, errors = batch.backend.xp, batch.layout.unfold(errors)
    shape = (*errors.shape[:-2], 1, errors.shape[-1])
    spoilt = xp.all(xp.isnan(errors), axis=-2, keepdims=True)
    errors = xp.where(spoilt, 0.0, xp.where(xp.isnan(errors), xp.inf, errors))
    if batch.many and not each:
        errors = xp.sum(errors, axis=-3 if batch.split else -1, keepdims=True)
    return batch.layout.fold(xp.broadcast_to(xp.argmin(errors, axis=-2, keepdims=True), shape))


def _solve(
    backend: Backend, options: Options, problem: Problem, held: Held | None, y: Array, alpha: Array
) -> Solution:
    if held is None or options.stats:
        return ladder.solve(backend, options, problem._replace(y=y, alpha=alpha))
    return backend.in_blocks(lambda y: held.solve(options, y, alpha), (y,), -1, target_block(held))


def _by_groups(backend: Backend, solve: Any, y: Array, path: Array, index: Array) -> Solution:
    """Solve the targets of each alpha together."""
    xp, parts, order = backend.xp, [], []
    size = max(backend.block() // y.shape[-2], y.shape[-2])
    for i in range(path.shape[1]):
        (own,), alpha = xp.nonzero(index == i), path[:, i : i + 1, ...]
        if own.shape[0]:
            taken = partial(lambda alpha, some: solve(xp.take(y, some, axis=-1), alpha), alpha)
            parts.append(backend.in_blocks(taken, (own,), -1, size))
            order.append(own)
    back = xp.argsort(xp.concat(order))
    return tree_map(lambda *own: xp.take(xp.concat(own, axis=-1), back, axis=-1), *parts)


def _along_path(
    backend: Backend, options: Options, problem: Problem, path: Array, y: Array, index: Array
) -> Solution:
    """Solve every target for every alpha, and keep its own."""
    xp = backend.xp

    def solve(inputs: tuple[Array, ...]) -> Solution:
        *arrays, index = inputs

        def kept(array: Array) -> Array:
            places = xp.broadcast_to(index, (array.shape[0], 1, *array.shape[2:]))
            return xp.take_along_axis(array, places, axis=1)

        return tree_map(kept, ladder.solve(backend, options, Problem(*arrays, path)))  # type: ignore[call-arg]

    return one_by_one(backend, solve, (problem.X, y, problem.weights, index))
