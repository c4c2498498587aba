"""The gradient of one small problem in extra precision, where that costs next to nothing.

Rounding in `A.T @ r` gives the `k**2 * |r|` term of the error bound, for refinement as for QR. With
it gone, a large residual no longer leaves the last digits to luck.
"""

from lsq_xp._problem import Array
from lsq_xp._solver.arrays import nonzero
from lsq_xp._solver.design import Design
from lsq_xp._solver.limits import epsilon

MOST_ELEMENTS = 2**10


def affordable(design: Design) -> bool:
    small = design.rows * (design.columns + design.problem.y.shape[-1]) <= MOST_ELEMENTS
    return small and design.batch == (1, 1) and not design.backend.is_complex(design.dtype)


def gradient(design: Design, coef: Array) -> Array:
    """`A.T @ (b - A @ coef)`. Cut at half their digits, the factors' heads multiply exactly."""
    backend, xp, shift = design.backend, design.xp, design.shifts[0]

    def split(values: Array, like: Array) -> tuple[Array, Array]:
        top = xp.sqrt(nonzero(backend, backend.squares(like))) * (4 / epsilon(design.bits) ** 0.5)
        grid = xp.nextafter(top, 2 * top) - top
        head = xp.round(values / grid) * grid
        return head, values - head

    # The weights go with the residual, and the shift is cut apart from X, so that X is not rounded.
    residual = design.targets() - backend.matmul(design.block(), coef)
    if design.weights is not None:
        residual = residual * design.roots
    X = design.present(design.problem.X)
    centred = X if shift is None else design.present(X - shift)
    head, tail = split(X, centred)
    if shift is not None:
        shift_head, shift_tail = split(shift, centred)
        head, tail = design.present(head - shift_head), tail - shift_tail
    first, rest = split(residual, residual)
    return backend.inner(head, first) + (backend.inner(head, rest) + backend.inner(tail, residual))
