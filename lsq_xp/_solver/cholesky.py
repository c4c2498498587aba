"""Inverting a Gram matrix, with a bound on its condition number.

A Cholesky factorisation that succeeds proves little, and neither does its smallest pivot. The bound
here comes from the whole inverse factor, which also makes every later solve a pair of products.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from lsq_xp._problem import Array
from lsq_xp._solver.arrays import nonzero, norm
from lsq_xp._solver.design import Design
from lsq_xp._solver.limits import Limits, in_range, trusted

# In single precision the order can be too loose a bound on the largest eigenvalue of a scaled Gram
# matrix. Where that matters, its Frobenius norm is used above the first of these orders, and power
# iteration above the second.
LOOSE_ORDER, VERY_LOOSE_ORDER = 8, 16
POWER_STEPS = 3
# What those few steps may leave the product of the two extreme eigenvalues short by.
POWER_MARGIN = 3


class Inverse(NamedTuple):
    """The inverse of a Gram matrix, penalty included."""

    apply: Callable[[Array], Array]
    diagonal: Array  # of the Gram matrix, as a column
    condition: Array  # how much the error that a step leaves can exceed eps times it, squared
    safe: Array  # whether refinement with it can be believed
    factor: Array


def _dominant(design: Design, apply: Callable[[Array], Array], start: Array) -> Array:
    """A lower estimate of the largest eigenvalue of a positive operator."""
    vector = start
    for _ in range(POWER_STEPS):
        vector = apply(vector / design.xp.sqrt(design.backend.squares(vector)))
    return design.xp.sqrt(design.xp.max(design.backend.squares(vector), axis=-1, keepdims=True))


def _probes(design: Design, weight: Array) -> Array:
    """Two starts for power iteration: an irregular one, and the heaviest coordinate."""
    backend, xp = design.backend, design.xp
    index = backend.cast(backend.arange(design.order)[:, None], design.real_dtype)
    heaviest = backend.cast(weight == xp.max(weight, axis=-2, keepdims=True), design.real_dtype)
    pair = xp.broadcast_arrays(xp.cos(index * index), heaviest * (2 + xp.sin(index)))
    return backend.cast(xp.concat(pair, axis=-1), design.dtype)


def invert(design: Design, gram: Array, limits: Limits) -> Inverse:
    """Factor the Gram matrix of a design's form. It may be overwritten."""
    backend, xp = design.backend, design.xp
    constrained = design.options.intercept and not design.primal
    if constrained:
        # Centring leaves a null vector. Whatever is added along the intercept's column has no
        # effect on the answer, so lift it to an eigenvalue of one in the scaled matrix.
        sizes = backend.diagonal(gram) + (0.0 if design.alpha is None else design.alpha)
        share = xp.where(design.roots == 0, 0.0, design.roots / xp.sqrt(sizes))
        lift = design.roots / norm(backend, share)
        gram = gram + lift * lift.mT
    own = diagonal = backend.diagonal(gram)
    if design.alpha is not None:
        diagonal = diagonal + design.alpha
    if not design.primal and not design.larger and design.usable is not None:
        diagonal = xp.where(design.usable, diagonal, 1.0)

    largest: Callable[[], Array] | None = None
    if design.bits == 32 and design.order > LOOSE_ORDER and not design.larger:
        largest = cache(partial(_largest, design, gram, own, diagonal))
        if backend.overwrites(design.order):
            largest()
    factor = backend.inverse_factor(gram, diagonal)

    def apply(vector: Array) -> Array:
        return backend.matmul(factor, backend.matmul(backend.conj(factor), vector, -2))

    if design.larger:
        condition, safe = _trust_penalty(design, diagonal, limits)
    else:
        condition, safe = _trust_factor(design, factor, apply, diagonal, largest, limits)
    safe = safe & xp.all(in_range(diagonal, limits), axis=-2, keepdims=True)
    if constrained:
        factor = constrain(design, factor)
    return Inverse(apply, diagonal, condition, safe, factor)


def _largest(design: Design, gram: Array, own: Array, diagonal: Array) -> Array:
    """The largest eigenvalue of the scaled Gram matrix: a bound, or an estimate if it is large."""
    backend, xp = design.backend, design.xp
    scale, extra = xp.sqrt(diagonal), diagonal - own
    if design.order <= VERY_LOOSE_ORDER:
        correlations = backend.total(backend.row_squares(gram / scale / scale.mT))
        return xp.sqrt(correlations + backend.total(1 - (own / diagonal) ** 2))
    return _dominant(
        design,
        lambda v: (backend.matmul(gram, v / scale) + extra * v / scale) / scale,
        _probes(design, xp.ones_like(diagonal)),
    )


def _trust_factor(
    design: Design, factor: Array, apply: Callable[[Array], Array], diagonal: Array,
    largest: Callable[[], Array] | None, limits: Limits,
) -> tuple[Array, Array]:  # fmt: skip
    """The condition number of the smaller Gram matrix, scaled, and whether it can be trusted."""
    backend, xp, order = design.backend, design.xp, design.order
    inflation = backend.row_squares(factor)
    condition = raw = order * backend.total(inflation * diagonal)
    if design.shift_norms is not None:
        raw = condition + order * backend.total(inflation * backend.square(design.shift_norms))

    def tighter(bound: Array, largest: Callable[[], Array]) -> Array:
        if order <= VERY_LOOSE_ORDER:
            return bound * (largest() / order)
        scale, probes = xp.sqrt(diagonal), _probes(design, inflation * diagonal)
        estimate = largest() * _dominant(design, lambda v: scale * apply(scale * v), probes)
        # The mean eigenvalue is a floor that no unlucky start can get under.
        return xp.minimum(bound, xp.maximum(POWER_MARGIN * estimate, bound / order**2))

    if largest is not None:
        near = 2 * condition > limits.condition
        condition = backend.when(near, partial(tighter, condition, largest), condition)
    return condition, trusted(condition, raw, limits)


def _trust_penalty(design: Design, diagonal: Array, limits: Limits) -> tuple[Array, Array]:
    """The same for the larger Gram matrix, whose eigenvalues lie between alpha and its trace.

    Its steps are not measured in the contract's norm, which costs a second power of that spread.
    """
    backend = design.backend
    spread = raw = backend.total(diagonal) / design.alpha
    if design.shift_norms is not None:
        raw = spread + backend.squares(design.shift_norms) / design.alpha
    return spread**2, trusted(spread, raw, limits) & in_range(design.alpha, limits)


def constrain(design: Design, factor: Array) -> Array:
    """Make every dual solution orthogonal to the intercept's column, which frees the intercept."""
    backend = design.backend
    roots = backend.cast(design.roots, design.dtype)
    normal = backend.inner(factor, roots)
    normal = normal / nonzero(backend, norm(backend, normal))
    return factor - backend.matmul(factor, normal) * backend.adjoint(normal)
