"""What a null space decides: the answer of least norm, and which coordinates are determined."""

from typing import NamedTuple

from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array
from lsq_xp._solver.arrays import at_most, nonzero
from lsq_xp._solver.limits import RANK_CUTOFF, epsilon

# Entry j of a computed null vector is off by about eps times the norm of row j of the inverse.
NULL_NOISE = 4 * RANK_CUTOFF
# Units within this ratio of each other cannot magnify that noise enough to matter.
EVEN_UNITS = 16


def settle(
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
