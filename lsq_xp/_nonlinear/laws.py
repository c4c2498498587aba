"""`exponential_fit` and `power_fit`, which need no starting guess."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lsq_xp import _checks
from lsq_xp._backends.base import Backend
from lsq_xp._batch import Batch, one_by_one
from lsq_xp._curves.design import solve_embedded
from lsq_xp._curves.frame import extent, used_rows
from lsq_xp._curves.result import adopted
from lsq_xp._curves.series import Samples, Series
from lsq_xp._lazy import takes_dask
from lsq_xp._nonlinear import optimum
from lsq_xp._nonlinear.curve import Data, Model
from lsq_xp._nonlinear.fit import MAX_STEPS, ParameterFit, fields
from lsq_xp._nonlinear.law_curve import (
    RATES,
    Law,
    curve_slopes,
    curve_values,
    from_origin,
    guess,
    variables,
)
from lsq_xp._nonlinear.progress import run_in_parts
from lsq_xp._nonlinear.step import Settings
from lsq_xp._problem import Array, Options, Problem, tree_map
from lsq_xp._results import STATIC
from lsq_xp._solver.limits import epsilon
from lsq_xp._solver.statistics import transformed
from lsq_xp._status import INVALID_DATA, NO_DATA, NOT_CONVERGED, OK, RANK_DEFICIENT

# A curve this steep that the data do not determine is running away to a step.
STEEP = 8


@dataclass(frozen=True, repr=False, eq=False)
class LawFit(ParameterFit):
    """The result of `exponential_fit` and `power_fit`.

    Attributes
    ----------
    params : array, shape (..., 2) or (..., 3)
        The amplitude, the rate or exponent, and the offset if there is one. Far from x = 0 the
        amplitude can round to zero or infinity. `predict` does not use it.
    status, steps : array, shape (...)
    stats : Stats or None
        For multiplicative errors, `rss`, `sigma` and `r2` are those of log(y).
    """

    _inner: Array = field(repr=False)  # b, k and perhaps a
    _frame: Array = field(repr=False)  # the origin of x, and the origin and unit of u
    _law: tuple[bool, bool] = field(metadata=STATIC, repr=False)

    def _evaluate(self, backend: Backend, options: Options, X: Array, low: Array | None) -> Array:
        own = adopted(backend, options, (self._inner, self._frame))
        return backend.run(_predict, (options, Law(*self._law)), (2, 2, 1, 1), X, low, *own)


@takes_dask("series")
def exponential_fit(
    x: Any, y: Any, *, offset: bool = False, errors: str = "additive", weights: Any = None,
    nan_policy: str = "propagate", stats: bool = False, axis: int = -1, progress: bool = False,
) -> LawFit:  # fmt: skip
    """Fit ``amplitude * exp(rate * x)``, and an offset if asked, to each of a batch of series.

    Parameters
    ----------
    x, y : array, shape (..., N)
    offset : bool
    errors : {"additive", "multiplicative"}
        True least squares in y, or the straight line through log(y), for which y must be positive.
    weights, nan_policy, stats, axis, progress
        As in `curve_fit`.

    Returns
    -------
    LawFit

    Examples
    --------
    >>> import lsq_xp as lsq
    >>> lsq.exponential_fit([0, 1, 2, 3], [9, 5, 3, 2], offset=True).params.round(6)
    array([ 8.      , -0.693147,  1.      ])
    """
    call = Series(x, y, weights=weights, nan_policy=nan_policy, stats=stats, axis=axis)
    return _run(call, False, offset, errors, progress)


@takes_dask("series")
def power_fit(
    x: Any, y: Any, *, offset: bool = False, errors: str = "additive", weights: Any = None,
    nan_policy: str = "propagate", stats: bool = False, axis: int = -1, progress: bool = False,
) -> LawFit:  # fmt: skip
    """Fit ``amplitude * x**exponent``, and an offset if asked, to each of a batch of series.

    It takes the arguments of `exponential_fit`. x must be positive, or with additive errors zero.

    Examples
    --------
    >>> import lsq_xp as lsq
    >>> lsq.power_fit([0, 1, 4, 9], [0, 3, 6, 9]).params.round(9)
    array([3. , 0.5])
    """
    call = Series(x, y, weights=weights, nan_policy=nan_policy, stats=stats, axis=axis)
    return _run(call, True, offset, errors, progress)


def _run(call: Series, power: bool, offset: bool, errors: str, progress: bool) -> LawFit:
    _checks.one_of("errors", errors, "additive", "multiplicative")
    law, backend = Law(power, _checks.flag("offset", offset)), call.backend
    if law.offset and errors != "additive":
        raise ValueError("offset=True needs errors='additive': log(y) has no line with an offset")
    call.refuse_complex()
    arrays, logged = call.arrays(), errors != "additive"
    static = call.options, not logged or call.splits(), call.samples, law, logged
    run = partial(run_in_parts, backend) if _checks.flag("progress", progress) else backend.run
    fit = run(_fit, static, (*call.core, 2), *arrays, call.real("low"))
    call.report(fit.status, x_name="x")
    return fit


def _additive(
    backend: Backend, options: Options, law: Law, problem: Problem
) -> tuple[optimum.Optimum, Array]:
    xp, (rows, eps) = backend.xp, (problem.X.shape[-2], epsilon(options.bits))
    size = backend.piece // (rows * (4 if problem.X.shape[0] == 1 else RATES))
    start, end = backend.in_pieces(
        partial(guess, backend, options, law), tree_map(backend.constant, problem), size
    )
    X = xp.concat([own.mT for own in variables(backend, law, problem.X - end)], axis=-2).mT
    model = Model(partial(curve_values, backend, law), partial(curve_slopes, backend, law), eps)
    find = partial(
        optimum.find, backend, options, model, Settings(MAX_STEPS, optimum.default_tol(eps), True)
    )
    found = one_by_one(backend, find, Data(problem.y, X, problem.weights, start, None, None))

    b, k = (xp.abs(found.params[..., j : j + 1, :]) for j in (0, 1))
    away = (found.status == RANK_DEFICIENT) & (k > STEEP) & (b > 0)
    if law.offset:
        matters = b > eps**0.5 * k * xp.abs(found.params[..., 2:, :])
        # A straight line is the limit of an amplitude and an offset that both grow without end.
        away = away & matters | (found.status == OK) & (k < 4 * eps**0.5)
    return found._replace(status=xp.where(away, NOT_CONVERGED, found.status)), end


def _multiplicative(
    backend: Backend, options: Options, problem: Problem
) -> tuple[optimum.Optimum, Array]:
    xp, y = backend.xp, backend.cast(problem.y, options.dtype)
    outside = xp.where(xp.isnan(y), backend.constant(y), xp.inf)  # which no policy omits
    logs = xp.where(y > 0, xp.log(xp.where(y > 0, y, 1.0)), outside)

    def line(t: Array, _: None) -> Array:
        return xp.concat([xp.ones_like(t).mT, t.mT], axis=-2).mT

    solution = solve_embedded(backend, options, line, problem._replace(y=logs), None)
    coef = xp.where(solution.status >= INVALID_DATA, 0.0, solution.coef)
    params = xp.concat([xp.exp(coef[..., :1, :]), coef[..., 1:, :]], axis=-2)
    found = optimum.Optimum(params, solution.status, 0 * solution.status, solution.stats)
    return found, xp.zeros_like(coef[..., :1, :])


def _fit(
    backend: Backend, options: Options, split: bool, samples: Samples, law: Law, logged: bool,
    *arrays: Array,
) -> LawFit:  # fmt: skip
    xp, batch = backend.xp, Batch.of(backend, options, False, split or options.stats, *arrays)
    problem, (low,) = batch.problem, batch.extras
    usable = used_rows(backend, options, problem)
    x = backend.cast(problem.X, options.dtype)
    origin, _ = extent(backend, x, usable)
    origin = xp.where(origin > 0, origin, 1.0) if law.power else origin
    moved = from_origin(backend, law, origin, x, low)
    middle, half = extent(backend, moved, usable)
    problem = problem._replace(X=(moved - middle) / half)
    found, end = (
        _multiplicative(backend, options, problem)
        if logged
        else _additive(backend, options, law, problem)
    )

    failed = (found.status == INVALID_DATA) | (found.status == NO_DATA)
    inner = xp.where(failed, 1.0, found.params)
    b, k, anchor = inner[..., :1, :], inner[..., 1:2, :], middle + end * half
    place = (anchor + (xp.log(origin) if law.power else origin)) / half
    height, decay = b / k if law.offset else b, xp.exp(-k * place)
    params = [xp.where(height == 0, 0.0, height * decay), k / half]
    zero, one = xp.zeros_like(k), xp.ones_like(k)
    # The derivatives of each reported parameter by the inner ones, but for a factor.
    factors, rows = [decay, one / half], [[b if logged else one, -height * place], [zero, one]]
    if law.offset:
        params.append(inner[..., 2:, :] - height)
        factors.append(one)
        rows = [
            [1 / k, -height * (place + 1 / k), zero],
            [zero, one, zero],
            [-1 / k, height / k, one],
        ]
    stats = found.stats
    if stats is not None:
        matrix = xp.concat([xp.concat(row, axis=-1) for row in rows], axis=-2)
        stats = transformed(backend, stats, xp.concat(factors, axis=-2), matrix)
    found = found._replace(params=xp.where(failed, xp.nan, xp.concat(params, axis=-2)), stats=stats)
    return LawFit(
        **fields(batch, samples, found),
        _inner=batch.vectors(xp.where(failed, xp.nan, inner)),
        _frame=batch.vectors(xp.concat([origin + zero, anchor + zero, half + zero], axis=-2)),
        _law=(law.power, law.offset),
    )


def _predict(
    backend: Backend, options: Options, law: Law, x: Array, low: Array | None, inner: Array,
    frame: Array,
) -> Array:  # fmt: skip
    xp, x = backend.xp, backend.cast(x[..., 0], options.dtype)
    origin, anchor, half = (frame[..., j : j + 1] for j in range(3))
    u = (from_origin(backend, law, origin, x, None if low is None else low[..., 0]) - anchor) / half
    params = xp.moveaxis(inner, -1, 0)[..., None]
    values = curve_values(backend, law._replace(power=False), (u,), params)
    return xp.where(x < 0, xp.nan, values) if law.power else values
