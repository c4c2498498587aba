"""QR and SVD of a whole stack by array operations, for libraries that would loop over it."""

from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array
from lsq_xp._solver.arrays import nonzero, norm

# Jacobi's method converges quadratically, in about ten sweeps.
MOST_SWEEPS = 40


def _phase(backend: Backend, a: Array) -> Array:
    return backend.xp.where(a == 0, 1.0, a / nonzero(backend, backend.xp.abs(a)))


def householder(backend: Backend, a: Array, *, basis: bool) -> tuple[Array, Array]:
    """The reduced Q, if asked for, and R. There is one step for each column."""
    xp, (rows, columns) = backend.xp, a.shape[-2:]
    order, work, mirrors = min(rows, columns), a + 0.0, []
    for j in range(order):
        column = work[..., j:, j : j + 1]
        size = norm(backend, column)
        mirror = column / nonzero(backend, size)
        head = mirror[..., :1, :]
        length = xp.where(size == 0, xp.inf, xp.sqrt(1 + xp.abs(head)))
        mirror[..., :1, :] = head + _phase(backend, head)
        mirror = mirror / length  # of norm root two, or zero
        work[..., j:, j:] -= mirror * backend.inner(mirror, work[..., j:, j:])
        mirrors += [mirror] * basis
    upper = backend.arange(order)[:, None] <= backend.arange(columns)
    triangle = xp.where(upper, work[..., :order, :], 0.0)
    if not basis:
        return None, triangle
    q = xp.zeros_like(work[..., :order])
    q[..., :order, :] = backend.eye(order, a.dtype)
    for j, mirror in reversed(list(enumerate(mirrors))):
        q[..., j:, j:] -= mirror * backend.inner(mirror, q[..., j:, j:])
    return q, triangle


def jacobi(backend: Backend, a: Array) -> tuple[Array, Array, Array]:
    """The SVD of square matrices of order 3 or more, whose columns have norms up to about one.

    Half the columns are rotated against the other half at once, and the pairs then move round.
    """
    xp, order = backend.xp, a.shape[-1]
    both = xp.concat([a, xp.zeros_like(a) + backend.eye(order, a.dtype)], axis=-2)
    if order % 2:
        both = xp.concat([both, xp.zeros_like(both[..., :1])], axis=-1)
    half, eps = both.shape[-1] // 2, float(xp.finfo(a.dtype).eps)

    def sweep(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        left, right, _ = state
        moved = backend.full((), False, xp.bool)
        for _ in range(2 * half - 1):  # after which every column is back in its place
            first, second = left[..., :order, :], right[..., :order, :]
            overlap = backend.total(backend.conj(first) * second)
            p, q, size = backend.squares(first), backend.squares(second), xp.abs(overlap)
            turns = size > eps * (4 * xp.sqrt(p * q) + eps**2)
            ratio = (q - p) / (2 * xp.where(turns, size, 1.0))
            tangent = xp.where(
                turns,
                _phase(backend, ratio) / (xp.abs(ratio) + xp.hypot(ratio, xp.ones_like(ratio))),
                0.0,
            )
            cosine = 1 / xp.sqrt(1 + tangent**2)
            sine = cosine * tangent * _phase(backend, overlap)
            left, right = cosine * left - backend.conj(sine) * right, sine * left + cosine * right
            left, right = (
                xp.concat([left[..., :1], right[..., :1], left[..., 1:-1]], axis=-1),
                xp.concat([right[..., 1:], left[..., -1:]], axis=-1),
            )
            moved = moved | xp.any(turns)
        return left, right, moved

    start = both[..., :half], both[..., half:], backend.full((), True, xp.bool)
    both = xp.concat(
        backend.repeat(sweep, start, lambda state: state[2], MOST_SWEEPS)[:2], axis=-1
    )[..., :order]
    descending = xp.argsort(-backend.squares(both[..., :order, :]), axis=-1)
    both = xp.take_along_axis(both, xp.broadcast_to(descending, both.shape), axis=-1)
    values = xp.sqrt(backend.squares(both[..., :order, :]))
    return (
        both[..., :order, :] / nonzero(backend, values),
        values[..., 0, :],
        backend.adjoint(both[..., order:, :]),
    )
