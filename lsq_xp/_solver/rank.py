"""The last rung: a small triangle's rank, and its inverse of least norm in the caller's units."""

from functools import partial
from typing import NamedTuple

from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array
from lsq_xp._solver.arrays import at_most, nonzero
from lsq_xp._solver.limits import RANK_CUTOFF, epsilon

# Entry j of a computed null vector is off by about eps times the norm of row j of the inverse.
NULL_NOISE = 4 * RANK_CUTOFF
# Units within this ratio of each other cannot magnify that noise enough to matter.
EVEN_UNITS = 16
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
    tiny = xp.abs(xp.linalg.diagonal(triangle))[..., None, :] <= exact**0.75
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
    factor, known = _settle(backend, bits, factor, null, lost, top, scale, probe)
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
    factor, known = _settle(backend, bits, factor, null, lost, top, scale, probe)
    # At full rank the triangular inverse is the more accurate.
    return Revealed(
        xp.where(lost == 0, inverse, factor),
        xp.where(lost == 0, backend.eye(order, u.dtype), xp.where(kept, u, 0.0)),
        lost,
        known,
    )


def _settle(
    backend: Backend, bits: int, factor: Array, null: Array, lost: Array, top: Array, scale: Array,
    probe: Array,
) -> tuple[Array, Array]:  # fmt: skip
    """The factor of least norm, and `Revealed.known`. `top` is the largest singular value."""
    xp, order = backend.xp, factor.shape[-1]
    noise = NULL_NOISE * epsilon(bits) * top * (1 + xp.sqrt(backend.squares(factor, -1)))
    noise = at_most(backend, noise, order**-0.5 / 4)  # some entry of a unit vector must be above it
    touched = backend.squares(null, -1) > noise**2
    probe_noise = xp.sum(noise * xp.abs(probe), axis=-2, keepdims=True)
    probed = backend.squares(backend.multiply(probe.mT, null), -1) > probe_noise**2
    known = ~xp.concat([touched, probed], axis=-2)
    return _least_norm(backend, factor, null, scale, noise, lost), known


class _Elimination(NamedTuple):
    step: Array
    factor: Array
    rest: Array  # the part of the null space not yet given a pivot
    basis: Array
    conditions: Array


def _least_norm(
    backend: Backend, factor: Array, null: Array, scale: Array, noise: Array, lost: Array
) -> Array:
    """Move the columns of `factor` along `null` to their least norm after division by `scale`.

    The norm is least when `(null / scale**2).mH @ factor` is zero. Uneven units would let the
    rounding noise in `null` decide that. So the null space is first brought to echelon form, with
    pivots in the smallest units, and entries that are only noise are left out of the conditions.
    """
    xp, (order, nullity) = backend.xp, null.shape[-2:]
    index, slots = backend.arange(order), backend.arange(nullity)
    smallest = xp.min(scale, axis=-2, keepdims=True)
    uneven = xp.max(scale, axis=-2, keepdims=True) > EVEN_UNITS * smallest
    steps = xp.where(uneven, lost, 0)

    def eliminate(state: _Elimination) -> _Elimination:
        size = xp.sqrt(backend.squares(state.rest, -1))
        priority = xp.where(size > noise, xp.log(size) - xp.log(scale), -xp.inf)
        pivot = (index[:, None] == xp.argmax(priority, axis=-2, keepdims=True)) & (
            state.step < steps
        )

        def at_pivot(a: Array) -> Array:
            return xp.sum(xp.where(pivot, a, 0.0), axis=-2, keepdims=True)

        length = nonzero(backend, at_pivot(size))
        direction = at_pivot(state.rest) / length
        vector = backend.multiply(state.rest, backend.adjoint(direction))
        weighted = vector * (at_pivot(scale) / scale) ** 2
        condition = xp.where(xp.abs(vector) > noise, weighted, 0.0)
        here = slots == backend.cast(state.step, slots.dtype)
        return _Elimination(
            state.step + 1,
            xp.where(pivot, 0.0, state.factor - vector / length * at_pivot(state.factor)),
            xp.where(pivot, 0.0, state.rest - vector * direction),
            xp.where(here, vector, state.basis),
            xp.where(here, condition, state.conditions),
        )

    zeros = xp.zeros_like(null)
    start = _Elimination(backend.full((), 0, xp.int32), factor, null, zeros, zeros)
    end = backend.repeat(eliminate, start, lambda state: state.step < xp.max(steps), nullity)
    basis = xp.where(uneven, end.basis, null)
    conditions = backend.adjoint(xp.where(uneven, end.conditions, null * (smallest / scale) ** 2))
    unused = xp.all(basis == 0, axis=-2, keepdims=True) & backend.eye(nullity, xp.bool)
    coupling = backend.inverse(xp.where(unused, 1.0, backend.multiply(conditions, basis)))
    excess = backend.multiply(coupling, backend.multiply(conditions, end.factor))
    return end.factor - backend.multiply(basis, excess)
