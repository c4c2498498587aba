"""Inverting the smaller Gram matrix, with a bound on its condition number.

A Cholesky factorisation that succeeds proves little, and neither does its smallest pivot. The bound
here comes from the whole inverse factor, which also makes every later solve a pair of products.
"""

from collections.abc import Callable
from typing import NamedTuple

from lsq_xp._problem import Array
from lsq_xp._solver.arrays import nonzero, norm, square, sum_squares
from lsq_xp._solver.design import Design
from lsq_xp._solver.limits import Limits, in_range, trusted

# In single precision the order is too loose a bound on the largest eigenvalue of a scaled Gram
# matrix. Above the first order its Frobenius norm is used, and above the second, power iteration.
LOOSE_ORDER, VERY_LOOSE_ORDER = 8, 16
POWER_STEPS = 3
# What those few steps may leave the product of the two extreme eigenvalues short by.
POWER_MARGIN = 3


class Inverse(NamedTuple):
    """The inverse of the smaller Gram matrix, penalty included."""

    apply: Callable[[Array], Array]
    diagonal: Array  # of the Gram matrix, as a column
    condition: Array  # an upper estimate for the Gram matrix scaled by its diagonal
    safe: Array  # whether refinement with it can be believed
    factor: Array | None


def _dominant(design: Design, apply: Callable[[Array], Array], start: Array) -> Array:
    """A lower estimate of the largest eigenvalue of a positive operator."""
    vector = start
    for _ in range(POWER_STEPS):
        vector = apply(vector / design.xp.sqrt(sum_squares(design.backend, vector)))
    return design.xp.sqrt(
        design.xp.max(sum_squares(design.backend, vector), axis=-1, keepdims=True)
    )


def _probes(design: Design, weight: Array) -> Array:
    """Two starts for power iteration: an irregular one, and the heaviest coordinate."""
    backend, xp = design.backend, design.xp
    index = backend.cast(backend.arange(design.order)[:, None], design.real_dtype)
    heaviest = backend.cast(weight == xp.max(weight, axis=-2, keepdims=True), design.real_dtype)
    pair = xp.broadcast_arrays(xp.cos(index * index), heaviest * (2 + xp.sin(index)))
    return backend.cast(xp.concat(pair, axis=-1), design.dtype)


def invert(design: Design, gram: Array, limits: Limits) -> Inverse:
    """Factor `A.mH @ A` of a tall problem or `A @ A.mH` of a wide one. It may be overwritten."""
    backend, xp, order = design.backend, design.xp, design.order
    constrained = design.options.intercept and not design.tall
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
    if not design.tall and design.usable is not None:
        diagonal = xp.where(design.usable, diagonal, 1.0)
    scale = xp.sqrt(diagonal)

    sharpen, largest = design.bits == 32 and order > VERY_LOOSE_ORDER, order
    if design.bits == 32 and LOOSE_ORDER < order <= VERY_LOOSE_ORDER:
        correlations = backend.total(backend.row_squares(gram / scale / scale.mT))
        largest = xp.sqrt(correlations + backend.total(1 - (own / diagonal) ** 2))
    if sharpen:
        extra = diagonal - own
        largest = _dominant(
            design,
            lambda v: (backend.matmul(gram, v / scale) + extra * v / scale) / scale,
            _probes(design, xp.ones_like(diagonal)),
        )
    factor = backend.inverse_factor(gram, diagonal)
    inflation = backend.row_squares(factor)
    condition = raw_condition = order * backend.total(inflation * diagonal)
    if design.shift_norms is not None:
        taken = inflation * square(backend, design.shift_norms)
        raw_condition = condition + order * backend.total(taken)

    def apply(vector: Array) -> Array:
        return backend.matmul(factor, backend.matmul(backend.conj(factor), vector, -2))

    if not sharpen:
        condition = condition * (largest / order)
    else:
        probes = _probes(design, inflation * diagonal)
        estimate = largest * _dominant(design, lambda v: scale * apply(scale * v), probes)
        # The mean eigenvalue is a floor that no unlucky start can get under.
        estimate = xp.maximum(POWER_MARGIN * estimate, condition / order**2)
        condition = xp.minimum(condition, estimate)
    safe = xp.all(in_range(diagonal, limits), axis=-2, keepdims=True)
    if constrained:
        factor = constrain(design, factor)
    return Inverse(
        apply, diagonal, condition, safe & trusted(condition, raw_condition, limits), factor
    )


def constrain(design: Design, factor: Array) -> Array:
    """Make every dual solution orthogonal to the intercept's column, which frees the intercept."""
    backend = design.backend
    roots = backend.cast(design.roots, design.dtype)
    normal = backend.inner(factor, roots)
    normal = normal / nonzero(backend, norm(backend, normal))
    return factor - backend.matmul(factor, normal) * backend.adjoint(normal)


def invert_by_larger(design: Design, limits: Limits) -> Inverse:
    """The same inverse through the larger Gram matrix, by the Woodbury identity.

    That matrix is singular but for the penalty, so without one nothing is safe.
    """
    backend = design.backend
    b = design.block() if design.tall else backend.adjoint(design.block())
    alpha = (
        backend.full((1, 1, 1, 1), 0.0, design.real_dtype) if design.alpha is None else design.alpha
    )
    larger = backend.gram(b, -1)
    factor = backend.inverse_factor(larger, backend.diagonal(larger) + alpha)

    def unconstrained(vector: Array) -> Array:
        half = backend.matmul(backend.adjoint(factor), backend.matmul(b, vector))
        return (vector - backend.inner(b, backend.matmul(factor, half))) / alpha

    def constrained(vector: Array) -> Array:
        """Like `constrain`. The intercept's part goes first, or alpha magnifies it."""
        weight = backend.inner(roots, free)
        dual = unconstrained(vector - roots * (backend.inner(free, vector) / weight))
        return dual - free * (backend.inner(roots, dual) / weight)

    apply = unconstrained
    if design.options.intercept and not design.tall:
        roots = backend.cast(design.roots, design.dtype)
        apply, free = constrained, unconstrained(roots)

    diagonal = sum_squares(backend, b).mT + alpha
    spread = raw = backend.total(diagonal) / alpha
    if design.shift_norms is not None:
        raw = spread + sum_squares(backend, design.shift_norms) / alpha
    # The subtraction costs a power of the unscaled condition number beyond the usual two, and the
    # contract's scaled norm one more.
    safe = (
        trusted(spread**2, raw, limits) & in_range(alpha, limits) & in_range(spread * alpha, limits)
    )
    return Inverse(apply, diagonal, spread**4, safe, None)
