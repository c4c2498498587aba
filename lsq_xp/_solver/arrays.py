"""Small array helpers that stay in range and have finite derivatives at zero."""

from functools import partial

import numpy as np

from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array
from lsq_xp._solver.limits import gram_limits, in_range

# Multiplying by an explicit inverse leaves a residual of eps * k. Above this k it is refined away.
PLAIN_INVERSE = 16


def real(backend: Backend, a: Array) -> Array:
    return backend.xp.real(a) if backend.is_complex(a.dtype) else a


def root(backend: Backend, a: Array) -> Array:
    """The square root, with a derivative of zero at zero."""
    xp = backend.xp
    return xp.where(a == 0, 0.0, xp.sqrt(xp.where(a == 0, 1.0, a)))


def nonzero(backend: Backend, a: Array) -> Array:
    """A divisor: `a`, with ones for its zeros."""
    return backend.xp.where(a == 0, 1.0, a)


def _scaled_norm(backend: Backend, a: Array, axis: int) -> Array:
    xp = backend.xp
    peak = nonzero(backend, backend.constant(xp.max(xp.abs(a), axis=axis, keepdims=True)))
    return peak * root(backend, backend.squares(a / peak, axis))


def plain_norm(backend: Backend, a: Array, axis: int) -> Array:
    """`norm` in one pass, with a branch for extreme magnitudes. It has no derivative at zero."""
    bits = backend.xp.finfo(a.dtype).bits
    squares = backend.row_squares(a) if axis == -1 else backend.squares(a)
    extreme = ~in_range(squares, gram_limits(bits, bits, 0.0, inverse=False))
    return backend.when(extreme, partial(_scaled_norm, backend, a, axis), backend.xp.sqrt(squares))


def norm(backend: Backend, a: Array, axis: int = -2) -> Array:
    """The 2-norm along an axis, which is kept. It holds where the squares overflow or underflow."""
    if not backend.looks or backend.differentiates((a,)):
        return _scaled_norm(backend, a, axis)
    if axis == -1 or a.shape[-1] == 1 or a.shape[-2] * a.shape[-1] < backend.piece // 16:
        return plain_norm(backend, a, axis)
    # A last, constant target often leaves exact zeros, which should not slow the others.
    parts = [plain_norm(backend, own, axis) for own in (a[..., :-1], a[..., -1:])]
    return backend.xp.concat(parts, axis=-1)


def join(backend: Backend, arrays: list[Array], axis: int) -> Array:
    """Concatenate matrices, broadcasting their batch axes."""
    if len(arrays) == 1:
        return arrays[0]
    shapes = {tuple(a.shape[:-2]) for a in arrays}
    if len(shapes) > 1:
        batch = np.broadcast_shapes(*shapes)
        arrays = [backend.xp.broadcast_to(a, (*batch, *a.shape[-2:])) for a in arrays]
    return backend.xp.concat(arrays, axis=axis)


def padded(backend: Backend, array: Array, rows: int) -> Array:
    """With rows of zeros below, up to `rows` in all."""
    if array.shape[-2] == rows:
        return array
    zeros = backend.full((1, 1, rows - array.shape[-2], array.shape[-1]), 0, array.dtype)
    return join(backend, [array, zeros], -2)


def at_most(backend: Backend, a: Array, bound: float) -> Array:
    return backend.xp.where(a > bound, bound, a)


def solve_small(backend: Backend, matrix: Array, inverse: Array, right: Array) -> Array:
    """Solve with a matrix of unit scale, as stably as by substitution, given its inverse."""
    xp, plain = backend.xp, backend.matmul(inverse, right)

    def refined() -> Array:
        solution = plain
        for _ in range(2):
            solution = solution + backend.matmul(inverse, right - backend.matmul(matrix, solution))
        return solution

    rough = xp.any(xp.abs(inverse) >= PLAIN_INVERSE, axis=(-2, -1), keepdims=True)
    return backend.when(rough, refined, plain)
