"""A fitted kernel model, and its predictions."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lsq_xp import _labels
from lsq_xp._backends.base import Backend, Callback
from lsq_xp._inputs import Arguments
from lsq_xp._kernels.functions import Kernel
from lsq_xp._prediction import product, read_rows
from lsq_xp._problem import Array, Options, tree_map
from lsq_xp._results import STATIC, Fit


class Form(NamedTuple):
    """All of a kernel and its solution that is not an array."""

    kind: Any
    degree: float
    embedded: bool = False
    constant: bool = False  # the embedding keeps its constant feature
    padded: bool = False  # coef0 is not zero


@dataclass(frozen=True, repr=False, eq=False)
class KernelFit(Fit):
    """The result of `kernel_ridge`. With K targets, each array has a last axis of length K.

    Attributes
    ----------
    dual_coef : array, shape (..., N)
        The weight of each row's kernel function, or with `centers` each centre's.
    intercept, status : array, shape (...)
    method : {"primal", "dual"}
        "primal" if it was solved on a finite embedding, or on centres.
    """

    dual_coef: Array
    intercept: Array
    status: Array
    method: str = field(metadata=STATIC)
    _coef: Array = field(repr=False)  # as in `Solved`
    _support: Array | None = field(repr=False)
    _gamma: Array = field(repr=False)
    _coef0: Array = field(repr=False)
    _form: tuple[Any, ...] = field(metadata=STATIC, repr=False)
    _columns: int = field(metadata=STATIC, repr=False)
    _many_targets: bool = field(metadata=STATIC, repr=False)

    def predict(self, X: Any) -> Array:
        """Evaluate the fitted functions, a block of rows at a time.

        Parameters
        ----------
        X : array, shape (..., n, M)
            For a precomputed kernel, its values against the training rows, (..., n, N).

        Returns
        -------
        array, shape (..., n) or (..., n, K)
        """
        _labels.check_columns(self, X)
        many = self._many_targets
        backend, options, (X, _) = read_rows(X, self._columns, self.dual_coef, many)
        own = self._coef, self._support, self._gamma, self._coef0
        bits = min(
            max(options.bits, Arguments(coef=self._coef).precision("coef")[1]),
            backend.widest_bits(),
        )
        own = tree_map(lambda a: backend.asarray(a, backend.floating(bits)), own)
        form, core = Form(*self._form), (2, 1 + many, 2, 2, 2)
        static = options, bits, form._replace(kind=None), wrapped(backend, form.kind, X), many
        return backend.run(_predict, static, core, X, *own)


def wrapped(backend: Backend, kind: Any, X: Array) -> str | Callback:
    if not callable(kind):
        return kind
    example = np.empty((2, X.shape[-1]), f"float{backend.default_bits()}")
    return backend.callback(kind, example, example)


def _predict(
    backend: Backend, options: Options, bits: int, form: Form, kind: str | Callback, many: bool,
    X: Array, *others: Array,
) -> Array:  # fmt: skip
    xp, dtype = backend.xp, backend.floating(bits)
    coef, support, gamma, coef0 = tree_map(lambda a: backend.cast(a, dtype), others)
    kernel, coef = Kernel(kind, form.degree, gamma, coef0), coef if many else coef[..., None]
    coef, intercept = coef[..., :-1, :], coef[..., -1:, :]

    def of_rows(X: Array) -> Array:
        X = backend.cast(X, dtype)
        if form.embedded:
            X = kernel.embed(backend, X, *form[3:])
        elif support is not None:
            X = kernel.between(backend, X, support)
        elif not backend.certainly(xp.isfinite(X)):  # a missing row's column may hold NaN
            X = xp.where(xp.all(coef == 0, axis=-1, keepdims=True).mT, 0.0, X)
        return backend.cast(product(backend, dtype, X, coef) + intercept, options.dtype)

    shapes = [a.shape[:-2] for a in (X, support, gamma, coef0) if a is not None]
    each = math.prod(np.broadcast_shapes(*shapes)) * coef.shape[-2]
    fitted = backend.in_blocks(of_rows, (X,), -2, backend.block() // max(4 * each, 1))
    return fitted if many else fitted[..., 0]
