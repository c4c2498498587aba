"""`kernel_ridge`: reading the call, and choosing a form."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from lsq_xp import _checks, _labels
from lsq_xp._backends.base import Backend, Callback
from lsq_xp._batch import Batch
from lsq_xp._call import Call
from lsq_xp._cost.choice import estimate, kernel_seconds
from lsq_xp._cost.sizes import Sizes
from lsq_xp._kernels import forms
from lsq_xp._kernels.functions import NAMES, Kernel
from lsq_xp._kernels.result import Form, KernelFit, wrapped
from lsq_xp._planning import SURELY_FITS, gigabytes
from lsq_xp._problem import Array, Options, natural_method
from lsq_xp._solver.arrays import nonzero

# The exact form holds half of the kernel matrix, and its panels a little more. A compiler may
# keep several copies.
HELD, HELD_COMPILED = 0.65, 2.0


def kernel_ridge(
    X: Any, y: Any, *, kernel: str | Callable[[Array, Array], Array] = "rbf", gamma: Any = None,
    degree: float = 3, coef0: Any = 1.0, alpha: Any = 1.0, intercept: bool = True,
    centers: Any = None, weights: Any = None, nan_policy: str = "propagate",
) -> KernelFit:  # fmt: skip
    """Fit ``f(x) = sum(dual_coef * kernel(x, X)) + intercept`` to each of a batch of problems.

    It minimises ``sum(weights * (y - f(X))**2) + alpha * dual_coef @ kernel(X, X) @ dual_coef``.

    Parameters
    ----------
    X : array, shape (..., N, M), or (..., N, N) for a precomputed kernel
    y : array, shape (..., N) or (..., N, K)
    kernel : {"rbf", "laplacian", "linear", "polynomial", "precomputed"} or callable
        As in scikit-learn. A callable maps rows of (..., n, M) and (..., m, M) to (..., n, m).
    gamma, coef0 : float or array, shape (...)
        `gamma` is 1 / M by default.
    degree : float
    centers : int or array of shape (..., m, M), optional
        Use the kernel at these points alone, or at this many rows of `X`, chosen evenly at random
        with a fixed seed. Memory then does not grow with N.
    alpha, intercept, weights, nan_policy
        As in `lstsq`.

    Returns
    -------
    KernelFit

    Examples
    --------
    >>> import lsq_xp as lsq
    >>> lsq.kernel_ridge([[0], [1], [2]], [100, 100, 100]).predict([[1], [50]]).round(9)
    array([100., 100.])
    """
    if not callable(kernel):
        _checks.one_of("kernel", kernel, *NAMES)
    if (
        isinstance(degree, bool)
        or not isinstance(degree, numbers.Real)
        or not 0 <= degree < math.inf
    ):
        raise ValueError(f"degree must be a finite number, zero or more, got {degree!r}")
    _checks.given(coef0=coef0)
    count = None
    if isinstance(centers, numbers.Number):
        count, centers = _checks.whole_number("centers", centers, 1), None
    call = Call(
        X, y, alpha=alpha, weights=weights, intercept=intercept, nan_policy=nan_policy,
        gamma=gamma, coef0=coef0, centers=centers,
    )  # fmt: skip
    backend, options, given = call.backend, call.options, call.arguments.arrays
    approximate = count is not None or centers is not None
    if gamma is None:
        given["gamma"] = np.array(1 / max(call.columns, 1))
    _check(call, kernel, approximate)
    form = Form("polynomial" if kernel == "poly" else kernel, float(degree))
    form = form if approximate else _choose(call, form, coef0)

    call.arguments.mask_with_nan("X")
    arrays = call.arrays()
    gamma, coef0, centres = (
        call.arguments.convert(n, options.dtype) for n in ("gamma", "coef0", "centers")
    )
    if count is not None:
        chosen = np.random.default_rng(0).choice(call.rows, min(count, call.rows), replace=False)
        with backend.context():
            rows = backend.to_device(arrays[0], options.dtype) if backend.compiles else arrays[0]
            centres = backend.xp.take(rows, backend.indices(np.sort(chosen)), axis=-2)
    static = (
        options,
        call.many,
        call.splits(),
        form._replace(kind=None),
        wrapped(backend, form.kind, arrays[0]),
    )
    solved = backend.run(_fit, static, (0, 0, 2, *call.core), gamma, coef0, centres, *arrays)
    call.report(solved.status)

    support = None
    if not form.embedded and kernel != "precomputed":
        support = backend.run(
            _finite_rows, (options,), (2,), arrays[0] if centres is None else centres
        )
    with backend.context():
        settings = [
            backend.to_device(a, options.dtype)[..., None, None] + 0 for a in (gamma, coef0)
        ]
    tall = form.embedded and (
        kernel != "linear" or natural_method(call.rows, call.columns) == "primal"
    )
    method = "primal" if approximate or tall else "dual"
    fit = KernelFit(
        *solved[:3], method, solved.coef, support, *settings, tuple(form), call.columns, call.many
    )
    return _labels.remembering(fit, X)


def _check(call: Call, kernel: Any, approximate: bool) -> None:
    backend, given, masks = call.backend, call.arguments.arrays, call.arguments.masks
    if backend.is_complex(call.options.dtype):
        raise TypeError("X and y must be real, but one of them is complex")
    if not call.columns:
        raise ValueError(f"X must have a column or more, got shape {tuple(given['X'].shape)}")
    if masked := [name for name in ("gamma", "coef0", "centers") if name in masks]:
        raise ValueError(f"{masked[0]} must have no masked entry")
    if kernel == "precomputed":
        if call.rows != call.columns or "X" in masks:
            raise ValueError(
                f"a precomputed kernel must be (..., N, N) with no masked entry, got shape "
                f"{tuple(given['X'].shape)}"
            )
        if approximate:
            raise ValueError("centers needs the rows of X, so the kernel cannot be 'precomputed'")
    batches = {name: tuple(given[name].shape) for name in ("gamma", "coef0")}
    if given["centers"] is not None:
        shape = tuple(given["centers"].shape)
        if len(shape) < 2 or shape[-1] != call.columns or not shape[-2]:
            raise ValueError(
                f"centers must be a count or of shape (..., m, {call.columns}), got {shape}"
            )
        batches["centers"] = shape[:-2]
    _checks.broadcast(**{"the rest": call.batch}, **batches)
    _checks.positive(backend, "gamma", given["gamma"])


def _choose(call: Call, form: Form, coef0: Any) -> Form:
    """Take a finite embedding if it is predicted to be faster, and refuse what cannot fit."""
    backend, rows, options = call.backend, call.rows, call.options
    if form.kind == "linear":
        return form._replace(embedded=True)
    plain = isinstance(coef0, int | float) and coef0 >= 0
    if form.kind == "polynomial" and plain and form.degree >= 1 and not form.degree % 1:
        width = math.comb(call.columns - (not coef0) + int(form.degree), int(form.degree))
        flags = False, False, False, options.intercept, True, False
        sizes, costs = Sizes(1, 1, rows, width, 1, options.bits, *flags), backend.worker().costs()
        if width < rows and estimate(sizes, "primal", *costs).seconds < kernel_seconds(
            sizes, call.columns, *costs
        ):
            return Form(form.kind, form.degree, True, not options.intercept, bool(coef0))
    needed = (HELD_COMPILED if backend.compiles else HELD) * rows**2 * options.bits / 8
    if needed > SURELY_FITS and needed > backend.memory():
        raise ValueError(
            f"exact kernel ridge on {rows:,} rows needs {gigabytes(needed)}, and the device has "
            f"{gigabytes(backend.memory())}. Pass centers=1000, or more, for an approximation "
            "whose memory does not grow with the rows."
        )
    return form


def _finite_rows(backend: Backend, options: Options, X: Array) -> Array:
    """A copy, with the mean of the finite rows in place of each other row."""
    xp, X = backend.xp, backend.cast(X, options.dtype)
    finite = xp.all(xp.isfinite(X), axis=-1, keepdims=True)
    count = nonzero(backend, xp.sum(backend.cast(finite, X.dtype), axis=-2, keepdims=True))
    mean = xp.sum(xp.where(finite, X, 0.0) / count, axis=-2, keepdims=True)
    return xp.where(finite, X, backend.constant(mean))


def _fit(
    backend: Backend, options: Options, many: bool, split: bool, form: Form, kind: str | Callback,
    gamma: Array, coef0: Array, centres: Array | None, X: Array, *arrays: Array,
) -> forms.Solved:  # fmt: skip
    xp, rows = backend.xp, X.shape[-2] if centres is None else centres.shape[-2]
    gamma, coef0 = (backend.cast(a, options.dtype)[..., None, None] for a in (gamma, coef0))
    kernel = Kernel(kind, form.degree, xp.where(gamma > 0, gamma, xp.nan), coef0)
    if form.embedded:
        if kind != "linear":  # a row that holds NaN or infinity still does
            X = backend.cast(X, options.dtype)
            finite = xp.isfinite(X)
            marks = xp.sum(
                xp.where(finite, 0.0, xp.abs(backend.constant(X))), axis=-1, keepdims=True
            )
            X = kernel.embed(backend, xp.where(finite, X, 0.0), *form[3:]) + marks
        batch = Batch.of(backend, options, many, split, X, *arrays)
        solved = forms.embedded(backend, options, batch.problem)
    else:
        if kind == "precomputed":  # a row is missing if its own entry is
            support, X = X, backend.diagonal(X) if rows else X[..., :1]
        else:
            support = _finite_rows(backend, options, X if centres is None else centres)
        batch = Batch.of(backend, options, many, split, X, *arrays, support, *kernel[2:])
        support, *settings = batch.extras
        solve = forms.exact if centres is None else forms.on_centres
        solved = solve(
            backend, options, Kernel(kind, form.degree, *settings), batch.problem, support
        )
    coef = solved.coef if rows or form.embedded else solved.coef[..., 1:, :]  # type: ignore[index]
    coef = batch.vectors(coef)
    return forms.Solved(batch.first(solved.dual, rows), *map(batch.scalars, solved[1:3]), coef)  # type: ignore[call-arg]
