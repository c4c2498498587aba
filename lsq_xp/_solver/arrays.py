"""Small array helpers that stay in range and have finite derivatives at zero."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np

from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array

T = TypeVar("T")


def real(backend: Backend, a: Array) -> Array:
    return backend.xp.real(a) if backend.is_complex(a.dtype) else a


def square(backend: Backend, a: Array) -> Array:
    """The squared magnitude of each element."""
    if backend.is_complex(a.dtype):
        return square(backend, backend.xp.real(a)) + square(backend, backend.xp.imag(a))
    return a * a


def sum_squares(backend: Backend, a: Array, axis: int = -2) -> Array:
    return backend.total(square(backend, a), axis)


def root(backend: Backend, a: Array) -> Array:
    """The square root, with a derivative of zero at zero."""
    xp = backend.xp
    return xp.where(a == 0, 0.0, xp.sqrt(xp.where(a == 0, 1.0, a)))


def nonzero(backend: Backend, a: Array) -> Array:
    """A divisor: `a`, with ones for its zeros."""
    return backend.xp.where(a == 0, 1.0, a)


def norm(backend: Backend, a: Array, axis: int = -2) -> Array:
    """The 2-norm along an axis, which is kept. It holds where the squares overflow or underflow."""
    xp = backend.xp
    peak = nonzero(backend, backend.constant(xp.max(xp.abs(a), axis=axis, keepdims=True)))
    return peak * root(backend, sum_squares(backend, a / peak, axis))


def join(backend: Backend, arrays: list[Array], axis: int) -> Array:
    """Concatenate matrices, broadcasting their batch axes."""
    if len(arrays) == 1:
        return arrays[0]
    shapes = {tuple(a.shape[:-2]) for a in arrays}
    if len(shapes) > 1:
        batch = np.broadcast_shapes(*shapes)
        arrays = [backend.xp.broadcast_to(a, (*batch, *a.shape[-2:])) for a in arrays]
    return backend.xp.concat(arrays, axis=axis)


def pairwise(combine: Callable[[T, T], T], items: Iterable[T]) -> T:
    """Reduce a stream as a balanced tree, so error and memory grow as the log of its length."""
    stack: list[T] = []
    for count, item in enumerate(items, 1):
        while count % 2 == 0:
            item, count = combine(stack.pop(), item), count // 2
        stack.append(item)
    while len(stack) > 1:
        last = stack.pop()
        stack.append(combine(stack.pop(), last))
    return stack[0]


def at_most(backend: Backend, a: Array, bound: float) -> Array:
    return backend.xp.where(a > bound, bound, a)
