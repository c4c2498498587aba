"""The public linear solvers: they check a call once, and hand it to the core."""

import math
from typing import Any, Literal

from lsq_xp import _checks, _labels
from lsq_xp._backends.base import Backend
from lsq_xp._backends.numpy_single import solve_single
from lsq_xp._call import Call, check_shapes, read_alpha
from lsq_xp._core import fit_linear
from lsq_xp._inputs import Arguments
from lsq_xp._lazy import takes_dask
from lsq_xp._problem import Array, Options, natural_method
from lsq_xp._results import LinearFit
from lsq_xp._status import Status

# Refined one by one, the columns of an inverse leave `X @ pinv(X)` unsymmetric by eps * k**2, where
# QR leaves eps * k. So the Gram rung serves while k is under half the order over this.
GENTLE = 1 / 32


@takes_dask("lstsq")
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
        "auto" takes the one that `plan` predicts to be faster.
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
    quick = nan_policy in ("propagate", "omit", "raise") and method in ("auto", "primal")
    if quick and rcond is None and stats is False and type(intercept) is bool:
        fit = solve_single(X, y, alpha, weights, intercept, nan_policy == "omit")
        if fit is not None:
            return fit

    call = Call(
        X, y, alpha=alpha, weights=weights, intercept=intercept, nan_policy=nan_policy, rcond=rcond,
        stats=stats,
    )  # fmt: skip
    options, arrays = call.options._replace(method=call.plan(method).method), call.arrays()
    fit = call.backend.run(fit_linear, (options, call.many, call.splits()), call.core, *arrays)
    call.report(fit.status, settled=True)
    return _labels.remembering(fit, X)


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
    _checks.given(X=X)
    arguments = Arguments(X=X, alpha=read_alpha(alpha))
    backend = arguments.backend
    check_shapes(arguments)
    arguments.mask_with_nan("X")
    dtype, bits = arguments.precision("X")
    X, alpha = arguments.convert("X", dtype), arguments.convert("alpha", backend.floating(bits))
    rows, columns = X.shape[-2:]
    method = natural_method(*sorted((rows, columns)))
    options = Options(dtype, bits, method, rcond=_checks.read_rcond(rcond))
    options = options._replace(gram_rcond=GENTLE / max(min(rows, columns), 1))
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
