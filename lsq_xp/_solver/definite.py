"""Positive definite systems that are not Gram matrices of known data, such as a kernel's."""

from collections.abc import Callable

from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array, spans
from lsq_xp._solver.arrays import join, norm, solve_small
from lsq_xp._solver.limits import RANK_CUTOFF, epsilon

# The rows of a panel. There are at most so many panels, and fewer where each costs a compilation
# or a device's launches.
PANEL, MOST_PANELS, FEW_PANELS = 256, 32, 8


def _checked_cholesky(backend: Backend, matrix: Array, smooth: bool) -> tuple[Array, Array]:
    xp, identity = backend.xp, backend.eye(matrix.shape[-1], matrix.dtype)
    lower = backend.cholesky(backend.constant(matrix))
    fine = xp.all(xp.isfinite(lower), axis=(-2, -1), keepdims=True)
    if smooth:  # hiding a failure afterwards would still leave NaN in a derivative
        return backend.cholesky(xp.where(fine, matrix, identity)), fine
    return lower if backend.certainly(fine) else xp.where(fine, lower, identity), fine


def checked_factor(backend: Backend, matrix: Array, *, smooth: bool) -> tuple[Array, Array]:
    """F with `F @ F.mH` the inverse, and where it exists. Elsewhere it is the identity."""
    lower, fine = _checked_cholesky(backend, matrix, smooth)
    return backend.invert_upper(backend.adjoint(lower)), fine


def solve_definite(
    backend: Backend, panel: Callable[[slice], Array], extra: Array, right: Array
) -> tuple[Array, Array]:
    """Solve a real system by Cholesky, holding only a triangle. Say where that can be trusted.

    `panel(rows)` makes those rows from the diagonal on, and `extra` adds to the diagonal.
    """
    xp, order, dtype = backend.xp, right.shape[-2], right.dtype
    blocks = spans(order, max(PANEL, -(-order // (MOST_PANELS if backend.looks else FEW_PANELS))))
    # A last column becomes an irregular probe, whose growth estimates the norm of the inverse.
    probe = xp.cos(backend.cast(backend.arange(order), dtype)[:, None] ** 2)
    done: list[tuple[Array, ...]] = []
    fine, growth = backend.full((), True, xp.bool), backend.full((), 1.0, dtype)
    for block in blocks:
        size, rows = block.stop - block.start, panel(block)
        scale = backend.constant(backend.diagonal(rows[..., :size]) + extra[..., block, :])
        scale = xp.sqrt(xp.where(scale > 0, scale, 1.0))
        top = join(backend, [right[..., block, :], scale * probe[block, :]], -1)
        for turn, (*_, rest, solved) in enumerate(done):
            later = rest[..., block.start - order + rest.shape[-1] :]
            update = backend.multiply(later[..., :size], later, (-2, -2))
            if turn:
                rows -= update
            else:
                rows = rows - update
            top = top - backend.multiply(later[..., :size], solved, (-2, -2))
        square = rows[..., :size] + backend.eye(size, dtype) * extra[..., block, :]
        square = square.mT / scale / scale.mT
        lower, sound = _checked_cholesky(backend, square, backend.differentiates((square,)))
        inverse, fine = backend.invert_upper(lower.mT), fine & sound
        growth = xp.maximum(growth, xp.max(backend.row_squares(inverse), axis=-2, keepdims=True))
        # Dividing by infinity stops what has failed from growing.
        divisor = xp.where(fine, scale, xp.inf)
        both = solve_small(
            backend, lower, inverse.mT, join(backend, [rows[..., size:], top], -1) / divisor
        )
        done.append(
            (
                scale,
                lower,
                inverse,
                both[..., : order - block.stop],
                both[..., order - block.stop :],
            )
        )

    found: list[Array] = []  # from the last block up
    probed = []
    for scale, lower, inverse, rest, solved in reversed(done):
        if found:
            solved = solved - backend.multiply(rest, xp.concat(found[::-1], axis=-2))
        scaled = solve_small(backend, lower.mT, inverse, solved)
        found.append(scaled / scale)
        probed.append(scaled[..., -1:])
    growth = xp.maximum(growth, norm(backend, xp.concat(probed, axis=-2)) / norm(backend, probe))
    limit = 1 / (RANK_CUTOFF * epsilon(xp.finfo(dtype).bits) * order)
    return xp.concat(found[::-1], axis=-2)[..., :-1], fine & (growth < limit)
