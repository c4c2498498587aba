"""The last rung: a small triangle's rank, and its inverse of least norm in the caller's units."""

from functools import partial
from typing import NamedTuple

from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array
from lsq_xp._solver.limits import RANK_CUTOFF, epsilon
from lsq_xp._solver.null_space import settle

# With fewer entries than this, an SVD takes less time than the array operations that avoid it.
WORTH_DEFLATING = 2**11
# Projecting a generalised inverse may shrink its squared norm this many times, and cost two bits.
CANCELLATION = 16


class Revealed(NamedTuple):
    """`factor @ left.mH` inverts the scaled triangle. Both are zero along its null space."""

    factor: Array
    left: Array
    lost: Array  # the dimension of the null space
    known: Array  # which coordinates, and then `probe`, the null space leaves alone


def reveal(
    backend: Backend, triangle: Array, scale: Array, probe: Array, cutoff: float, bits: int
) -> Revealed:
    """Invert a finite `triangle`, whose columns were divided by the column `scale`."""
    xp = backend.xp
    designs, sharers, order, _ = triangle.shape
    identity = backend.eye(order, triangle.dtype)
    # A pivot of exactly zero would only send a stack down the slow path of its library.
    tiny = epsilon(64) ** 2
    factor = backend.invert_upper(xp.where((identity != 0) & (triangle == 0), tiny, triangle))
    bound = order * backend.total(backend.row_squares(factor))
    plain = Revealed(
        factor,
        xp.zeros_like(factor) + identity,
        backend.full((designs, sharers, 1, 1), 0, xp.int32),
        backend.full((designs, sharers, order + 1, 1), True, xp.bool),
    )
    unclear = ~(bound * (2 * max(cutoff, tiny)) ** 2 <= 1)[..., 0, 0]
    if backend.certainly(~unclear):
        return plain
    if backend.looks and designs * sharers * order**2 >= WORTH_DEFLATING:
        deflate = partial(_deflate, backend, cutoff, bits)
        plain = plain._replace(factor=factor + 0.0)  # `redo` overwrites it, and the SVD needs it
        plain = backend.redo(unclear, deflate, (triangle, scale, probe), plain, None)
        unclear = unclear & (plain.lost == 0)[..., 0, 0]
    truncate = partial(_truncate, backend, cutoff, bits)
    return backend.redo(unclear, truncate, (triangle, scale, probe, factor), plain, None)


def _deflate(backend: Backend, cutoff: float, bits: int, inputs: tuple[Array, ...]) -> Revealed:
    """Columns that are dependent to rounding, among others that are clearly not, need no SVD.

    With ones for its tiny pivots, the triangle's inverse is a generalised one, whose columns and
    rows at those pivots span the two null spaces. `lost` is zero where that is not borne out.
    """
    xp, (triangle, scale, probe) = backend.xp, inputs
    order, exact = triangle.shape[-1], min(cutoff, RANK_CUTOFF * epsilon(bits))
    identity = backend.eye(order, triangle.dtype)
    tiny = backend.diagonal(xp.abs(triangle)).mT <= exact**0.75
    lost = xp.sum(backend.cast(tiny, xp.int32), axis=-1, keepdims=True, dtype=xp.int32)
    inverse = backend.invert_upper(xp.where(tiny & (identity != 0), 1.0, triangle))
    nullity = max(1, backend.at_most(lost, order))
    places = xp.argsort(-backend.cast(tiny, xp.int32), axis=-1)[..., :nullity]
    places = xp.broadcast_to(places, (*triangle.shape[:-1], nullity))
    null, left_null = (
        xp.where(
            backend.arange(nullity) < lost,
            backend.qr(xp.take_along_axis(own, places, axis=-1))[0],
            0.0,
        )
        for own in (inverse, backend.adjoint(inverse))
    )

    def outside(basis: Array, matrix: Array) -> Array:
        return matrix - backend.multiply(basis, backend.inner(basis, matrix))

    def squared(matrix: Array) -> Array:
        return backend.total(backend.row_squares(matrix))

    factor = backend.adjoint(outside(left_null, backend.adjoint(outside(null, inverse))))
    top = xp.sqrt(xp.max(backend.row_squares(triangle), axis=-2, keepdims=True))
    top, size = xp.where(top < 1, 1.0, top), squared(factor)
    proven = (
        (squared(backend.multiply(triangle, null)) <= (exact * top) ** 2)
        & (squared(backend.inner(left_null, triangle)) <= (exact * top) ** 2)
        & (order * size * (2 * cutoff) ** 2 <= 1)
        & (squared(inverse) <= CANCELLATION * size)
    )
    if not backend.certainly(proven):
        lost, factor, null = (xp.where(proven, own, 0) for own in (lost, factor, null))
    factor, known = settle(backend, bits, factor, null, lost, top, scale, probe)
    left = identity - backend.multiply(left_null, backend.adjoint(left_null))
    return Revealed(factor, left, lost, known)


def _truncate(backend: Backend, cutoff: float, bits: int, inputs: tuple[Array, ...]) -> Revealed:
    xp = backend.xp
    triangle, scale, probe, inverse = inputs
    order = triangle.shape[-1]
    u, values, vh = backend.svd(triangle)
    # Before centring each column had norm one, which the largest singular value is not below.
    top = xp.where(values < 1, 1.0, values)[..., None, :1]
    kept = values[..., None, :] > cutoff * top
    v = backend.adjoint(vh)
    factor, null = xp.where(kept, v / values[..., None, :], 0.0), xp.where(kept, 0.0, v)
    lost = xp.sum(backend.cast(~kept, xp.int32), axis=-1, keepdims=True, dtype=xp.int32)
    null = null[..., order - max(1, backend.at_most(lost, order)) :]
    factor, known = settle(backend, bits, factor, null, lost, top, scale, probe)
    # At full rank the triangular inverse is the more accurate.
    return Revealed(
        xp.where(lost == 0, inverse, factor),
        xp.where(lost == 0, backend.eye(order, u.dtype), xp.where(kept, u, 0.0)),
        lost,
        known,
    )
