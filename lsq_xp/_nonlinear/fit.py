"""`curve_fit`: reading the call, and its result."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from lsq_xp import _checks
from lsq_xp._backends import backend_for, is_device_array
from lsq_xp._backends.base import Backend, Callback
from lsq_xp._batch import Batch, one_by_one
from lsq_xp._curves.result import SeriesFit, adopted
from lsq_xp._curves.series import Samples, Series, Several
from lsq_xp._lazy import takes_dask
from lsq_xp._nonlinear import optimum
from lsq_xp._nonlinear.curve import Data, Model, automatic_slopes
from lsq_xp._nonlinear.progress import run_in_parts
from lsq_xp._nonlinear.step import Settings
from lsq_xp._nonlinear.user_model import given_slopes, model_values, refuse_mixing, tried
from lsq_xp._problem import Array, Options, tree_map
from lsq_xp._results import STATIC, Stats
from lsq_xp._solver.limits import epsilon

MAX_STEPS = 1000


@dataclass(frozen=True, repr=False, eq=False)
class ParameterFit(SeriesFit):
    params: Array
    status: Array
    steps: Array
    stats: Stats | None

    def _values(self) -> Array:
        return self.params


def fields(batch: Batch, samples: Samples, found: optimum.Optimum) -> dict[str, Any]:
    """Those of a `ParameterFit`."""
    return {
        "params": batch.vectors(found.params),
        "status": batch.scalars(found.status),
        "steps": batch.scalars(found.steps),
        "stats": batch.stats(found.stats, found.params.shape[-2]),
        "_axis": samples.axis,
        "_dated": int(samples.kind),
    }


@dataclass(frozen=True, repr=False, eq=False)
class CurveFit(ParameterFit):
    """The result of `curve_fit`. It can be pickled if its model can.

    Attributes
    ----------
    params : array, shape (..., P)
    status : array, shape (...)
    steps : array, shape (...)
        Those that were tried, rejected ones included.
    stats : Stats or None
        As SciPy's `curve_fit` gives them. R² is about the mean.
    """

    _model: Callable[..., Array] = field(metadata=STATIC, repr=False)
    _several: bool = field(metadata=STATIC, repr=False)

    def _variables(self, x: Any) -> Any:
        if self._several and not isinstance(x, tuple):
            raise TypeError(
                f"x must be a tuple of arrays, as it was in the fit, got {type(x).__name__}"
            )
        return Several(x) if self._several else x

    def _evaluate(self, backend: Backend, options: Options, X: Array, low: Array | None) -> Array:
        (params,) = adopted(backend, options, (self.params,))
        X, params = (backend.to_device(a, options.dtype) for a in (X, params))
        x, own = tuple(X[..., j] for j in range(X.shape[-1])), range(params.shape[-1])
        listed = [params[..., j : j + 1] for j in own]
        with backend.context():
            return model_values(backend, options, self._model, self._several, x, listed)


@takes_dask("series")
def curve_fit(
    model: Callable[..., Array], x: Any, y: Any, p0: Any, *, bounds: Any = None,
    jac: Callable[..., Any] | None = None, max_steps: int | None = None, tol: float | None = None,
    weights: Any = None, nan_policy: str = "propagate", stats: bool = False, axis: int = -1,
    progress: bool = False,
) -> CurveFit:  # fmt: skip
    """Fit a nonlinear model to each of a batch of series, by Levenberg-Marquardt.

    Parameters
    ----------
    model : callable
        ``model(x, *params)``, written with the library of the data. Each parameter arrives with a
        last axis of length one. It is called on pieces of the batch, from several threads, so
        whatever differs by series must come in through `x`.
    x : array of shape (..., N), or a tuple of them
    y : array, shape (..., N)
    p0 : array, shape (P,) or (..., P)
        The start. One outside the bounds is moved onto them.
    bounds : (lower, upper), optional
        Each is a scalar or shaped like `p0`, and may be infinite. Equal bounds fix a parameter.
    jac : callable, optional
        ``jac(x, *params)`` returns (..., N, P), or a list of the P derivatives. By default they are
        automatic on JAX and PyTorch, and differences elsewhere.
    max_steps : int, optional
        The default is 1,000.
    tol : float, optional
        The error to be left in each parameter, relative to its size plus its uncertainty. The
        default is 1.5e-8 in float64 and 8e-6 in float32.
    weights, nan_policy, stats, axis
        As in `polynomial_fit`.
    progress : bool
        Show a progress bar, unless the call is traced.

    Returns
    -------
    CurveFit

    Examples
    --------
    >>> import numpy as np
    >>> import lsq_xp as lsq
    >>> x = np.arange(6.0)
    >>> y = [3 / (1 + 0.5 * x), 8 / (1 + 2 * x)]
    >>> lsq.curve_fit(lambda x, a, b: a / (1 + b * x), x, y, [1, 1]).params.round(9)
    array([[3. , 0.5],
           [8. , 2. ]])
    """
    if not callable(model) or not (jac is None or callable(jac)):
        name, wrong = ("jac", jac) if callable(model) else ("model", model)
        raise TypeError(f"{name} must be a function of x and the parameters, got {wrong!r}")
    if tol is not None and not (isinstance(tol, numbers.Real) and 0 < float(tol) < 1):
        raise ValueError(f"tol must be None, or above 0 and below 1, got {tol!r}")
    if bounds is not None and not (hasattr(bounds, "__len__") and len(bounds) == 2):
        raise TypeError(f"bounds must be a pair (lower, upper), got {bounds!r}")
    _checks.given(p0=p0)
    steps = MAX_STEPS if max_steps is None else _checks.whole_number("max_steps", max_steps, 1)
    several = isinstance(x, tuple) and bool(x) and not isinstance(x[0], numbers.Number)
    given = {"p0": p0} | ({} if bounds is None else {"lower": bounds[0], "upper": bounds[1]})
    _checks.given(**given)
    call = Series(
        Several(x) if several else x, y, weights=weights, nan_policy=nan_policy, stats=stats,
        axis=axis, parameters={name: (_vector(value), 1) for name, value in given.items()},
    )  # fmt: skip
    call.refuse_complex()
    backend, options, arrays = call.backend, call.options, call.arrays()
    start, *limits = (
        call.real(name) if name in given else None for name in ("p0", "lower", "upper")
    )
    assert start is not None
    _check_parameters(backend, start, limits)

    example = np.empty(call.rows, f"float{options.bits}")
    examples = (
        (example,) * call.columns if several else example,
        *[np.empty((1, 1), example.dtype)] * start.shape[-1],
    )
    if backend.compiles and call.rows and math.prod(arrays[0].shape[:-2]) > 1:
        _try_on_made_up_series(call, model, several, start.shape[-1])
    functions = [f and backend.callback(f, *examples) for f in (model, jac)]
    static = options, call.splits(), call.samples, *functions, several, steps, tol and float(tol)
    run = partial(run_in_parts, backend) if _checks.flag("progress", progress) else backend.run
    fit = run(_fit, static, (*call.core, 1, 1, 1), *arrays, start, *limits)
    call.report(fit.status, x_name="x")
    return CurveFit(**fit._asdict(), _model=model, _several=several)


def _try_on_made_up_series(
    call: Series, model: Callable[..., Array], several: bool, count: int
) -> None:
    """A compiled fit cannot look at its own values, which may be traced."""
    backend, dtype = call.backend, call.options.dtype
    points = np.linspace([0.5, 1.0], [1.0, 2.0], call.rows).T
    with backend.context():
        x = tuple(backend.to_device(points + j / 7, dtype) for j in range(call.columns))
        params = backend.to_device(np.linspace(np.full((2, 1), 0.7), 1.3, count), dtype)
        values = partial(model_values, backend, call.options, model, several)
        refuse_mixing(backend, values, x, params)


def _vector(value: Any) -> Any:
    """A scalar as one parameter, and a list of a library's scalars as its array."""
    if isinstance(value, list | tuple) and any(map(is_device_array, value)):
        own = next(filter(is_device_array, value))
        xp = backend_for(own=own).xp
        zero = xp.zeros_like(own * 1.0)
        return xp.stack(xp.broadcast_arrays(*(item + zero for item in value)), axis=-1)
    if isinstance(value, numbers.Number):
        return [value]
    return value[None] if getattr(value, "ndim", 1) == 0 else value


def _check_parameters(backend: Backend, start: Array, limits: list[Array]) -> None:
    count = start.shape[-1]
    if not count:
        raise ValueError(f"p0 must hold a parameter or more, got shape {tuple(start.shape)}")
    if limits[0] is None:
        return
    for limit in limits:
        if limit.shape[-1] not in (1, count):
            raise ValueError(
                f"each of bounds must be a scalar or of shape (..., {count}), as p0 is, got "
                f"{tuple(limit.shape)}"
            )
    with backend.context():
        ordered = limits[0] <= limits[1]
        if backend.concrete(ordered) and not backend.xp.all(ordered):
            raise ValueError(f"bounds must have lower <= upper, got {limits[0]} and {limits[1]}")


def _fit(
    backend: Backend, options: Options, split: bool, samples: Samples, function: Callback,
    jac: Callback | None, several: bool, steps: int, tol: float | None, *arrays: Array,
) -> ParameterFit:  # fmt: skip
    xp = backend.xp
    start, lower, upper = tree_map(lambda a: backend.cast(a, options.dtype)[..., None], arrays[5:])
    if lower is not None:
        start = xp.where(lower <= upper, xp.minimum(xp.maximum(start, lower), upper), xp.nan)
    batch = Batch.of(backend, options, False, True, *arrays[:5], start, lower, upper)
    values = partial(model_values, backend, options, function.function, several)
    slopes = partial(automatic_slopes, backend, values) if backend.automatic else None
    if jac is not None:
        slopes = partial(given_slopes, backend, options, jac.function, several)
    traced = function.traced or (jac is not None and jac.traced)

    def solve(data: Data) -> optimum.Optimum:
        model, closes = Model(values, slopes, epsilon(options.bits)), traced
        if not backend.compiles and backend.concrete(data.y):
            model, closes = tried(backend, options, model, tree_map(backend.constant, data))
        elif not backend.compiles:
            closes = True
        settings = Settings(steps, tol or optimum.default_tol(model.eps))
        return optimum.find(backend, options, model, settings, data, traced=closes)

    X, y, weights, _ = batch.problem
    found = one_by_one(backend, solve, Data(y, X, weights, *batch.extras))
    return ParameterFit(**fields(batch, samples, found))
