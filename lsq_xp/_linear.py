"""The public linear solvers: they check a call once, and hand it to the core."""

import math
from typing import Any, Literal

import numpy as np

from lsq_xp import _checks, _plan
from lsq_xp._backends.base import Backend
from lsq_xp._backends.numpy_single import solve_single
from lsq_xp._core import fit_linear, only_where
from lsq_xp._inputs import Arguments
from lsq_xp._problem import Array, Options
from lsq_xp._results import LinearFit
from lsq_xp._status import Status


def lstsq(
    X: Any,
    y: Any,
    *,
    alpha: Any = 0.0,
    weights: Any = None,
    intercept: bool = False,
    nan_policy: Literal["propagate", "omit", "raise"] = "propagate",
    method: Literal["auto", "primal", "dual"] = "auto",
    rcond: float | None = None,
    stats: bool = False,
) -> LinearFit:
    """Solve a batch of linear least-squares problems.

    Each minimises ``sum(weights * |y - X @ coef - intercept|**2) + alpha * |coef|**2``. Of several
    minimisers it returns the `coef` of least norm. Batch axes broadcast.

    Parameters
    ----------
    X : array, shape (..., N, M)
        The designs. Pass ``X[None]`` to share one among a batch: it is not copied.
    y : array, shape (..., N) or (..., N, K)
        One target if it has one axis, or one fewer than `X`. K targets if it has as many or more.
    alpha : float or array, shape (...)
        The ridge penalty, zero or more. It may add batch axes, which gives a ridge path.
    weights : array, shape (..., N), optional
        They multiply the squared residuals. A row of weight zero is absent, even if it holds NaN.
    intercept : bool
        Fit an intercept, which is not penalised.
    nan_policy : {"propagate", "omit", "raise"}
        NaN makes its problem `INVALID_DATA`, drops its row for that problem and target, or raises.
        Infinity is never dropped. A masked entry always is.
    method : {"auto", "primal", "dual"}
        Which Gram matrix to use, ``X.T @ X`` or ``X @ X.T``. It changes the time, not the answer.
    rcond : float, optional
        Singular values of the scaled design up to this fraction of the largest count as zero. The
        default is 16 times the machine epsilon, at any N.
    stats : bool
        Fill ``fit.stats``.

    Returns
    -------
    LinearFit
        Its arrays are in the library, on the device and in the precision of `X` and `y`.

    Warns
    -----
    FitWarning
        Once, if any problem's status is not `OK` and values are not being traced.

    Examples
    --------
    >>> import lsq_xp as lsq
    >>> fit = lsq.lstsq([[0], [1], [2]], [[1, 0], [3, 1], [5, 2]], intercept=True)
    >>> fit.coef.round(12)
    array([[2., 1.]])
    >>> fit.predict([[10]]).round(12)
    array([[21., 10.]])
    """
    _checks.one_of("nan_policy", nan_policy, "propagate", "omit", "raise")
    _checks.one_of("method", method, "auto", "primal", "dual")
    intercept, stats = _checks.flag("intercept", intercept), _checks.flag("stats", stats)
    if rcond is None and not stats and method != "dual":
        fit = solve_single(X, y, alpha, weights, intercept)
        if fit is not None:
            return fit

    arguments = Arguments(X=X, y=y, weights=weights, alpha=_read_alpha(alpha))
    backend = arguments.backend
    many, batch = _check_shapes(arguments)
    dtype, bits = arguments.precision("X", "y")
    X, y = arguments.convert("X", dtype), arguments.convert("y", dtype)
    weights, present = _read_weights(arguments, backend.floating(bits))
    alpha = arguments.convert("alpha", backend.floating(bits))

    rows, columns = X.shape[-2:]
    targets = y.shape[-1] if many else 1
    form = _plan.choose_method(rows, columns, targets) if method == "auto" else method
    if form != _plan.natural_method(rows, columns):
        _plan.refuse_oversized(form, rows, columns, backend.item_bytes(dtype), backend.memory())
    if stats:
        _refuse_large_covariance(backend, (*batch, columns, columns, targets), dtype)
    if nan_policy == "raise" and not all(
        backend.concrete(a) for a in (X, y, weights) if a is not None
    ):
        raise ValueError(
            "nan_policy='raise' cannot raise on traced values. Use 'propagate', and test fit.ok."
        )

    omit = nan_policy == "omit"
    options = Options(dtype, bits, form, intercept, omit, _checks.read_rcond(rcond), stats)
    # Targets that share a design share its factor too, unless their gaps differ.
    shared = math.prod(batch) * targets > math.prod(X.shape[:-2])
    split = present is not None or (omit and shared and backend.may_hold_nan(y))
    fit = backend.run(
        fit_linear,
        (options, many, split),
        (2, 1 + many, 1, 0, 1 + many),
        X,
        y,
        weights,
        alpha,
        present,
    )

    failures = _checks.count_failures(backend, fit.status)
    # A negative weight or penalty always fails its problem, so a clean batch needs no look at them.
    if failures.keys() - {Status.RANK_DEFICIENT} or not backend.concrete(fit.status):
        _checks.not_negative(backend, "weights", weights, finite=False)
        _checks.not_negative(backend, "alpha", alpha, finite=True)
    if nan_policy == "raise" and Status.INVALID_DATA in failures:
        _raise_for_nan(backend, failures[Status.INVALID_DATA], X=X, y=y, weights=weights)
    _checks.warn(failures, math.prod(fit.status.shape))
    return fit


def pinv(X: Any, *, alpha: Any = 0.0, rcond: float | None = None) -> Array:
    """The pseudo-inverse of each matrix of a batch: ``pinv(X) @ y`` is ``lstsq(X, y).coef``.

    Parameters
    ----------
    X : array, shape (..., N, M)
    alpha : float or array, shape (...)
        A ridge penalty, which gives ``inv(X.mH @ X + alpha * I) @ X.mH``.
    rcond : float, optional
        As in `lstsq`. Rank is decided on the scaled matrix, so units do not affect it.

    Returns
    -------
    array, shape (..., M, N)

    Warns
    -----
    FitWarning
        If a matrix holds NaN, infinity or a masked entry. Its result is NaN.

    Examples
    --------
    >>> import lsq_xp as lsq
    >>> lsq.pinv([[1, 2], [2, 4]]).round(12)
    array([[0.04, 0.08],
           [0.08, 0.16]])
    """
    arguments = Arguments(X=X, alpha=_read_alpha(alpha))
    backend = arguments.backend
    _check_shapes(arguments)
    arguments.mask_with_nan("X")
    dtype, bits = arguments.precision("X")
    X, alpha = arguments.convert("X", dtype), arguments.convert("alpha", backend.floating(bits))
    rows, columns = X.shape[-2:]
    method = _plan.natural_method(*sorted((rows, columns)))
    options = Options(dtype, bits, method, rcond=_checks.read_rcond(rcond), orthogonal=True)
    inverse, status = backend.run(_invert, (options,), (2, 0), X, alpha)

    failures = _checks.count_failures(backend, status)
    if failures or not backend.concrete(status):
        _checks.not_negative(backend, "alpha", alpha, finite=True)
    _checks.warn(failures, math.prod(status.shape))
    return inverse


def _invert(
    backend: Backend, options: Options, X: Array, alpha: Array | None
) -> tuple[Array, Array]:
    # The identity as targets is small only on the wide side, so a tall matrix is transposed.
    xp, tall = backend.xp, X.shape[-2] > X.shape[-1]
    wide = X.mT if tall else X
    identity = backend.eye(wide.shape[-2], options.dtype)[(None,) * (X.ndim - 2) + (...,)]
    fit = fit_linear(backend, options, True, False, wide, identity, None, alpha, None)
    invalid = xp.any(fit.status == int(Status.INVALID_DATA), axis=-1)
    return fit.coef.mT if tall else fit.coef, backend.cast(invalid, xp.int32) * int(
        Status.INVALID_DATA
    )


def _read_alpha(alpha: Any) -> Any:
    """`None` for a penalty known to be zero, which then costs nothing."""
    if alpha is None or isinstance(alpha, bool):
        raise TypeError(f"alpha must be a number or an array of them, got {alpha}")
    if isinstance(alpha, int | float):
        if not 0 <= alpha < math.inf:
            raise ValueError(f"alpha must be finite and zero or more, got {alpha}")
        return float(alpha) or None
    return alpha


def _check_shapes(arguments: Arguments) -> tuple[bool, tuple[int, ...]]:
    """Whether y has an axis of targets, and the shape of the batch."""
    for name in "X", "y":
        if arguments.arrays.get(name, ...) is None:
            raise TypeError(f"{name} must be an array, got None")
    if "alpha" in arguments.masks:
        raise ValueError("alpha must have no masked entry")
    shapes = {name: tuple(a.shape) for name, a in arguments.arrays.items() if a is not None}
    _checks.matrix("X", shapes["X"])
    many = "y" in shapes and _checks.has_many_targets(shapes["X"], shapes["y"])
    rows = shapes["X"][-2]
    if "weights" in shapes and shapes["weights"][-1:] != (rows,):
        raise ValueError(
            f"weights must have shape (..., {rows}), one for each row of X, got {shapes['weights']}"
        )
    own = {"X": 2, "y": 1 + many, "weights": 1, "alpha": 0}
    return many, _checks.broadcast(**{k: s[: len(s) - own[k]] for k, s in shapes.items()})


def _read_weights(arguments: Arguments, dtype: Any) -> tuple[Array | None, Array | None]:
    """The weights, zero in the rows that X or they mask, and where y is not masked."""
    backend, masks = arguments.backend, arguments.masks
    weights = arguments.convert("weights", dtype)
    if "weights" in masks:
        weights = backend.asarray(np.where(masks["weights"], 0, arguments.arrays["weights"]), dtype)
    if "X" in masks:
        with backend.context():
            weights = only_where(backend, backend.asarray(~masks["X"].any(axis=-1), dtype), weights)
    return weights, backend.asarray(~masks["y"], dtype) if "y" in masks else None


def _refuse_large_covariance(backend: Backend, shape: tuple[int, ...], dtype: Any) -> None:
    size = math.prod(shape) * backend.item_bytes(dtype)
    if size > 2**28 and _plan.GRAM_COPIES * size > backend.memory():
        raise ValueError(
            f"stats=True needs a {shape[-2]:,} x {shape[-2]:,} covariance for each fit, "
            f"{_plan.gigabytes(size)} in all and {_plan.GRAM_COPIES} times that to work in, and "
            f"the device has {_plan.gigabytes(backend.memory())}. "
            "Fit fewer at a time, or leave stats off."
        )


def _raise_for_nan(backend: Backend, count: int, **arrays: Array) -> None:
    xp = backend.xp
    with backend.context():
        names = [name for name, a in arrays.items() if a is not None and not xp.all(xp.isfinite(a))]
    if names:
        raise ValueError(
            f"NaN or infinity in {' and '.join(names)} spoils {count:,} of the fits, and "
            "nan_policy is 'raise'. Use nan_policy='omit' to skip the rows that hold NaN."
        )
