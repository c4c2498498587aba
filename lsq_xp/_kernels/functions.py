"""The kernels, with scikit-learn's meanings, and the finite embedding of the polynomial one."""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lsq_xp._backends.base import Backend, Callback
from lsq_xp._problem import Array
from lsq_xp._solver.arrays import join, nonzero
from lsq_xp._solver.limits import epsilon

NAMES = "linear", "polynomial", "poly", "rbf", "laplacian", "precomputed"
# Differences are taken this many times fewer at once than a block holds, to stay in the cache.
CACHED = 32


class Kernel(NamedTuple):
    """A name or a function, with its settings as matrices of one entry."""

    kind: str | Callback
    degree: float
    gamma: Array
    coef0: Array

    def between(self, backend: Backend, a: Array, b: Array) -> Array:
        """The kernel of each row of `a` with each row of `b`."""
        if 0 in (*a.shape, *b.shape):
            return backend.multiply(a, b, (-1, -1))
        if isinstance(self.kind, Callback):
            return _called(backend, self.kind.function, a, b)
        if self.kind == "rbf":
            return backend.xp.exp(_rbf_exponent(backend, self.gamma, a, b))
        if self.kind == "laplacian":
            return backend.xp.exp(-self.gamma * _distances(backend, backend.xp.abs, a, b))
        products = backend.multiply(a, b, (-1, -1))
        if self.kind == "linear":
            return products
        return _power(self.gamma * products + self.coef0, self.degree)

    def embed(self, backend: Backend, X: Array, constant: bool, padded: bool) -> Array:
        """Features whose products are the kernel. `padded` says that `coef0` is not zero."""
        if self.kind == "linear":
            return X
        xp, scaled = backend.xp, backend.xp.sqrt(self.gamma) * X
        if padded:
            scaled = join(backend, [scaled, xp.sqrt(self.coef0) * xp.ones_like(X[..., :1])], -1)
        degree = int(self.degree)
        terms = list(itertools.combinations_with_replacement(range(scaled.shape[-1]), degree))
        terms = terms[:-1] if padded and not constant else terms
        ways = [math.prod(map(math.factorial, Counter(term).values())) for term in terms]
        features = backend.to_device(np.sqrt(math.factorial(degree) / np.array(ways)), X.dtype)
        for factor in np.transpose(terms):
            features = features * xp.take(scaled, backend.indices(factor), axis=-1)
        return backend.cast(features, X.dtype)


def _power(base: Array, degree: float) -> Array:
    """By products where it can be, as a general power costs as much as twenty of them."""
    if degree < 2 or degree % 1:
        return base if degree == 1 else base**degree
    half = _power(base, degree // 2)
    return half * half * base if degree % 2 else half * half


def _called(backend: Backend, function: Callable[..., Any], a: Array, b: Array) -> Array:
    """The caller's function sees plain matrices, unless there is a batch of them."""
    xp, batch = backend.xp, np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    count, shape = math.prod(batch), (a.shape[-2], b.shape[-2])
    lead = () if count == 1 else (count,)
    a, b = (
        xp.reshape(xp.broadcast_to(own, (*batch, *own.shape[-2:])), (*lead, *own.shape[-2:]))
        for own in (a, b)
    )
    found = function(a, b)
    if tuple(getattr(found, "shape", ())) != (*lead, *shape):
        raise ValueError(
            f"kernel must map arrays of shapes {tuple(a.shape)} and {tuple(b.shape)} to one of "
            f"{(*lead, *shape)}, but gave {tuple(getattr(found, 'shape', ()))}"
        )
    return xp.reshape(backend.cast(found, a.dtype), (*batch, *shape))


def _distances(backend: Backend, size: Callable[[Array], Array], a: Array, b: Array) -> Array:
    """Sums over the features of `size(difference)`, from the differences themselves."""
    xp, columns = backend.xp, b.mT
    columns = xp.reshape(xp.reshape(columns, (-1,)), columns.shape)[..., None, :]  # contiguous

    def of_rows(a: Array) -> Array:
        return xp.sum(size(a.mT[..., None] - columns), axis=-3)

    each = math.prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2])) * math.prod(b.shape[-2:])
    small = backend.looks
    return backend.in_blocks(of_rows, (a,), -2, backend.block() // (each * CACHED**small))


def _rbf_exponent(backend: Backend, gamma: Array, a: Array, b: Array) -> Array:
    """One product about the mean of `b`, unless its rows are so far apart that this cancels."""
    xp = backend.xp
    centre = backend.constant(
        backend.total(b) / nonzero(backend, backend.full((), b.shape[-2], b.dtype))
    )
    near, other = a - centre, b - centre
    own, reach = (gamma * backend.row_squares(rows) for rows in (near, other))
    left = join(backend, [2 * gamma * near, -own, -xp.ones_like(own)], -1)
    right = join(backend, [other, xp.ones_like(reach), reach], -1)
    far = xp.max(reach, axis=-2, keepdims=True) > epsilon(xp.finfo(b.dtype).bits) ** -0.25
    return backend.when(
        far,
        lambda: -gamma * _distances(backend, lambda d: d * d, a, b),
        backend.multiply(left, right, (-1, -1)),
    )
