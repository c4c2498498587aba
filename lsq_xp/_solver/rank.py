"""The last rung: a small triangle's rank, and its inverse of least norm in the caller's units."""

from functools import partial
from typing import NamedTuple

from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array
from lsq_xp._solver.arrays import at_most, nonzero, sum_squares
from lsq_xp._solver.limits import RANK_CUTOFF, epsilon

# Entry j of a computed null vector is off by about eps times the norm of row j of the inverse.
NULL_NOISE = 4 * RANK_CUTOFF
# Units within this ratio of each other cannot magnify that noise enough to matter.
EVEN_UNITS = 16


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
    truncate = partial(_truncate, backend, cutoff, bits)
    return backend.redo(unclear, truncate, (triangle, scale, probe, factor), plain, None)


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

    noise = NULL_NOISE * epsilon(bits) * top * (1 + xp.sqrt(sum_squares(backend, factor, -1)))
    noise = at_most(backend, noise, order**-0.5 / 4)  # some entry of a unit vector must be above it
    touched = sum_squares(backend, null, -1) > noise**2
    probe_noise = xp.sum(noise * xp.abs(probe), axis=-2, keepdims=True)
    probed = sum_squares(backend, backend.multiply(probe.mT, null), -1) > probe_noise**2

    factor = _least_norm(backend, factor, null, scale, noise, lost)
    # At full rank the triangular inverse is the more accurate.
    return Revealed(
        xp.where(lost == 0, inverse, factor),
        xp.where(lost == 0, backend.eye(order, u.dtype), xp.where(kept, u, 0.0)),
        lost,
        ~xp.concat([touched, probed], axis=-2),
    )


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
        size = xp.sqrt(sum_squares(backend, state.rest, -1))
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
