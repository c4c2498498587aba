"""Fits to a basis of the caller's own functions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from lsq_xp import _checks
from lsq_xp._backends.base import Backend, Callback
from lsq_xp._batch import Batch
from lsq_xp._curves.design import LONG, solve_embedded
from lsq_xp._curves.result import CoefficientFit, fields
from lsq_xp._curves.series import Samples, Series
from lsq_xp._inputs import Arguments
from lsq_xp._lazy import takes_dask
from lsq_xp._prediction import predict_linear
from lsq_xp._problem import Array, Options, leaves
from lsq_xp._results import STATIC
from lsq_xp._solver import ladder
from lsq_xp._solver.arrays import real

Basis = Callable[[Array], Array] | Sequence[Callable[[Array], Any]]
# Samples on which a basis is tried, to see whether each row depends on its own x alone.
TRIED = 64
# The eps by which a row may change with its place, as a matrix product's does.
ROUNDING = 64


@dataclass(frozen=True, repr=False, eq=False)
class BasisFit(CoefficientFit):
    """The result of `basis_fit`. It can be pickled if its basis can.

    Attributes
    ----------
    coef : array, shape (..., M)
    rank, status : array, shape (...)
    stats : Stats or None
    """

    _basis: Basis = field(metadata=STATIC, repr=False)

    def _evaluate(self, backend: Backend, options: Options, X: Array, low: Array | None) -> Array:
        with backend.context():
            if backend.concrete(X) and _uses_neighbours(backend, self._basis, X):
                _checks.warn_caller(
                    "the basis uses other samples of x, as x - x.mean() or x - x[0] does, so these "
                    "are the fitted curves only if x is the fitted one. Give it constants instead."
                )
        return predict_linear(_design(backend, self._basis, X[..., 0]), self.coef, None, False)


@takes_dask("series")
def basis_fit(
    basis: Basis, x: Any, y: Any, *, alpha: Any = 0.0, weights: Any = None,
    nan_policy: str = "propagate", stats: bool = False, axis: int = -1,
) -> BasisFit:  # fmt: skip
    """Fit a linear combination of functions of x to each of a batch of series.

    Parameters
    ----------
    basis : callable, or list of callables
        A function from x, of shape (..., N), to the design, (..., N, M). Or M functions, each of
        which returns a column or a constant. They get x in its own library, with its samples last,
        and dates as seconds since 1970. `predict` calls them again on its own x.
    x, y, alpha, weights, nan_policy, stats, axis
        As in `polynomial_fit`.

    Returns
    -------
    BasisFit

    Examples
    --------
    >>> import numpy as np
    >>> import lsq_xp as lsq
    >>> lsq.basis_fit([lambda x: 1, np.sqrt], [1, 4, 9], [5, 7, 9]).coef.round(9)
    array([3., 2.])
    """
    if not callable(basis):
        if not (isinstance(basis, list | tuple) and basis and all(map(callable, basis))):
            raise TypeError(f"basis must be a function or a list of functions, got {basis!r}")
        basis = tuple(basis)
    call = Series(x, y, alpha=alpha, weights=weights, nan_policy=nan_policy, stats=stats, axis=axis)
    backend, options, (X, *arrays) = call.backend, call.options, call.arrays()
    with backend.context():
        x = real(backend, X[(0,) * call.padding + (..., 0)])

    eager = not backend.differentiates(leaves((X, *arrays)))
    streamed = eager and x.ndim == 1 and x.shape[0] > LONG and _by_rows(backend, basis, x)
    design = _design(backend, basis, x[:TRIED] if streamed else x)
    is_complex = backend.is_complex(design.dtype) or backend.is_complex(options.dtype)
    options = options._replace(dtype=backend.floating(options.bits, is_complex))
    static = options, call.splits(), call.samples, Callback(basis) if streamed else None  # type: ignore[arg-type]
    fit = backend.run(_fit, static, call.core, X if streamed else design, *arrays)
    call.report(fit.status, x_name="x", design=None if streamed else design)
    return BasisFit(**fit._asdict(), _basis=basis)


def _design(backend: Backend, basis: Basis, x: Array) -> Array:
    """The basis at x. A row is NaN or infinite if its x is, whatever the basis makes of that."""
    xp = backend.xp
    x = xp.asarray(x) if isinstance(x, np.ndarray) else x
    with backend.context():
        found = [basis(x)] if callable(basis) else [function(x) for function in basis]
    read = Arguments(x=x, **{f"the result of basis[{i}]": own for i, own in enumerate(found)})
    names = list(read.arrays)[1:]
    for name in names:
        read.mask_with_nan(name)
    dtype = backend.floating(read.precision("x")[1], backend.is_complex(read.precision(*names)[0]))
    with backend.context():
        parts = [backend.cast(read.convert(name, dtype), dtype) for name in names]
        for part in parts:
            shape = tuple(part.shape[:-1] if callable(basis) else part.shape or x.shape)
            if shape != tuple(x.shape):
                raise ValueError(
                    f"basis must give shape (..., N{', M' * callable(basis)}) for x of (..., N), "
                    f"but gave {tuple(part.shape)} for {tuple(x.shape)}"
                )
        design = parts[0]
        if not callable(basis):
            design = xp.stack([xp.broadcast_to(part, x.shape) for part in parts], axis=-2).mT
        finite = xp.isfinite(x[..., None])
        if backend.certainly(finite):
            return design
        return xp.where(finite, design, backend.constant(x[..., None]))


def _twice(backend: Backend, basis: Basis, x: Array) -> tuple[Array, Array] | None:
    """The design, made whole and in two parts. `None` if the basis refuses another x, as when it
    uses arrays of the full length."""
    cut = max(x.shape[0] // 3, 1)
    try:  # each is copied, as a basis may reuse its output
        whole, *parts = (_design(backend, basis, own) * 1 for own in (x, x[:cut], x[cut:]))
        joined = backend.xp.concat(parts)
    except Exception:
        return None
    return (whole, joined) if whole.shape == joined.shape else None


def _differ(backend: Backend, whole: Array, part: Array) -> bool:
    xp = backend.xp
    size = xp.max(xp.where(xp.isfinite(whole), xp.abs(whole), 0.0), axis=0)
    differs = xp.any(xp.abs(whole - part) > ROUNDING * xp.finfo(size.dtype).eps * size)
    return backend.concrete(differs) and bool(differs)


def _by_rows(backend: Backend, basis: Basis, x: Array) -> bool:
    """Whether the basis can be evaluated a block at a time, without a derivative."""
    with backend.context():
        pair = _twice(backend, basis, x[:: x.shape[0] // TRIED])
        return not (pair is None or backend.differentiates(pair) or _differ(backend, *pair))


def _uses_neighbours(backend: Backend, basis: Basis, X: Array) -> bool:
    """Whether a trial among these points shows that a row depends on the others."""
    if X.shape[-2] < 2 or not math.prod(X.shape):
        return False
    x = X[(0,) * (X.ndim - 2) + (slice(None, None, -(-X.shape[-2] // TRIED)), 0)]
    pair = _twice(backend, basis, x)
    return pair is not None and _differ(backend, *pair)


def _fit(
    backend: Backend, options: Options, split: bool, samples: Samples, basis: Callback | None,
    *arrays: Array,
) -> CoefficientFit:  # fmt: skip
    """Fit a design, or else x with the `basis` that makes one."""
    batch = Batch.of(backend, options, False, split, *arrays)
    if basis is None:
        return CoefficientFit(
            **fields(batch, samples, ladder.solve(backend, options, batch.problem))
        )

    def embed(design: Callable[[Array], Array], x: Array, _: None) -> Array:
        return design(x[0, 0, :, 0])[None, None, ...] * 1  # a copy, since it may be kept

    design = partial(embed, partial(_design, backend, basis.function))
    solution = solve_embedded(backend, options, design, batch.problem, None)
    return CoefficientFit(**fields(batch, samples, solution))
