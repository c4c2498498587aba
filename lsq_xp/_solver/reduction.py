"""Rows reduced by QR to a few that pose the same problem, for every penalty.

The rows of `[1, X - x_shift]` and `y - y_shift`, weighted, are rotated so that all but a few are
zero. Only the shifts are large, so data far from the origin keep their digits.
"""

from collections.abc import Callable
from typing import NamedTuple

from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array, Options, Problem, pairwise, spans, tree_map
from lsq_xp._solver.arrays import join, nonzero, norm, padded, real, square, sum_squares
from lsq_xp._solver.design import Design
from lsq_xp._solver.householder import long_qr
from lsq_xp._solver.limits import epsilon, gram_limits, in_range
from lsq_xp._solver.qr import ASPECT

# A bound in which every rounding error has the same sign. The true error is a small part of it.
LARGEST_GROWTH = 64
# The multiply-adds up to which OpenBLAS keeps a product on one thread.
SERIAL_PRODUCT = 2**18
# On a CPU a block is this many times smaller than usual, to stay in the cache.
CACHED = 2


class Reduced(NamedTuple):
    a: Array  # (2 + M, 1 + M)
    b: Array  # (2 + M, K)
    x_shift: Array  # (1, M)
    y_shift: Array  # (1, K)


def rotate(backend: Backend, a: Array, b: Array) -> tuple[Array, Array]:
    """The triangle and the rotated targets, with a last row for the norm of what is left of each.

    A target that is not finite spoils only its own column.
    """
    xp, order = backend.xp, a.shape[-1]
    if (found := _by_products(backend, a, b)) is not None:
        r, along, rest = found
    elif b.shape[-1] > order:
        q, r = long_qr(backend, a)
        along = backend.inner(q, b)
        rest = norm(backend, b - backend.multiply(q, along))
    else:
        finite = xp.all(xp.isfinite(b), axis=-2, keepdims=True)
        both = join(backend, [a, xp.where(finite, b, 0.0)], -1)
        both = padded(backend, long_qr(backend, both, basis=False)[1], both.shape[-1])
        r, right = both[..., :order, :order], xp.where(finite, both[..., order:], xp.nan)
        along, rest = right[..., :order, :], norm(backend, right[..., order:, :])
    return padded(backend, r, order + 1), join(backend, [padded(backend, along, order), rest], -2)


def _by_products(backend: Backend, a: Array, b: Array) -> tuple[Array, Array, Array] | None:
    """Cholesky QR twice over, which is several times faster. `None` if that is in doubt."""
    xp, (rows, order), bits = backend.xp, a.shape[-2:], backend.xp.finfo(a.dtype).bits
    if rows < 4 * ASPECT * order or backend.compiles or backend.traits().kind == "gpu":
        return None

    def in_runs(function: Callable[[Array], Array], matrix: Array) -> list[Array]:
        """On a stack of runs of rows, and on the rest. BLAS gives so small a product one thread,
        so that chunks which are reduced side by side do not fight over the cores."""
        run = SERIAL_PRODUCT // order**2
        if not order <= run <= rows:
            return [function(matrix[..., None, :, :])]
        stack, rest = backend.in_runs(matrix, -2, run)
        return [function(stack), *([] if rest is None else [function(rest[..., None, :, :])])]

    def gram_of(matrix: Array) -> Array:
        parts = [backend.add_up(own) for own in in_runs(backend.gram, matrix)]
        return sum(parts[1:], parts[0])

    def times(matrix: Array, right: Array) -> list[Array]:
        return in_runs(lambda own: backend.multiply(own, right[..., None, :, :]), matrix)

    gram, limits = gram_of(a), gram_limits(bits, bits, 0.0, inverse=False)
    scale, first = xp.sqrt(backend.diagonal(gram)), backend.adjoint(backend.cholesky(gram))
    inverse = backend.invert_upper(first)
    # Multiplying by the inverse, and not substituting, moves each column by this many eps.
    growth = norm(backend, backend.multiply(xp.abs(inverse) * scale, xp.abs(first) / scale.mT))
    condition = backend.total(backend.row_squares(inverse * scale))
    sound = (growth <= LARGEST_GROWTH) & (condition <= epsilon(bits) ** -0.6)
    if not backend.certainly(sound & in_range(scale.mT**2, limits)):
        return None
    parts = [backend.add_up(backend.gram(own)) for own in times(a, inverse)]
    lower = backend.cholesky(sum(parts[1:], parts[0]))
    r = backend.multiply(backend.adjoint(lower), first)
    back = backend.multiply(backend.inverse(lower), backend.adjoint(inverse))  # the inverse of r.mH

    # What a first answer leaves is small, and so then is its rounding.
    coef = backend.multiply(backend.adjoint(back), backend.multiply(back, backend.inner(a, b)))
    left = b - join(
        backend, [xp.reshape(own, (*own.shape[:2], -1, b.shape[-1])) for own in times(a, coef)], -2
    )
    more, size = backend.multiply(back, backend.inner(a, left)), norm(backend, left)
    rest = 1 - sum_squares(backend, more / nonzero(backend, size))
    return r, backend.multiply(r, coef) + more, size * xp.sqrt(xp.where(rest < 0, 0.0, rest))


def reduce_block(
    backend: Backend, options: Options, problem: Problem, bits: int
) -> tuple[Reduced, Array]:
    """The reduction, and the count of usable rows."""
    options = options._replace(intercept=True)
    design = Design(backend, options, problem, bits, larger=not problem.tall)  # always by rows
    order = design.columns + 1

    def of_rows(rows: slice) -> tuple[Array, Array]:
        roots = backend.cast(design.roots[..., rows, :], design.dtype)
        return rotate(backend, join(backend, [roots, design.block(rows)], -1), design.targets(rows))

    def merge(*parts: tuple[Array, Array]) -> tuple[Array, Array]:
        return rotate(backend, *tree_map(lambda *own: join(backend, list(own), -2), *parts))

    on_cpu, most = (
        backend.traits().kind == "cpu",
        backend.piece // (design.batch[0] * (order + problem.y.shape[-1])),
    )
    blocks = spans(design.rows, max(most // CACHED if on_cpu else most, 8 * ASPECT * order))
    a, b = pairwise(merge, map(of_rows, blocks))
    return Reduced(a, b, *design.means), design.count


def stacked(backend: Backend, first: Reduced, second: Reduced) -> Reduced:
    """The rows of both, about their common mean. Any batch axes broadcast."""
    sizes = [norm(backend, own.a[..., :1]) for own in (first, second)]
    share = square(backend, sizes[1] / nonzero(backend, backend.xp.hypot(*sizes)))
    x_shift, y_shift = (
        old + share * (new - old) for old, new in zip(first[2:], second[2:], strict=True)
    )

    def moved(own: Reduced) -> tuple[Array, Array]:
        ones = own.a[..., :1]
        columns = own.a[..., 1:] + ones * (own.x_shift - x_shift)
        return join(backend, [ones, columns], -1), own.b + ones * (own.y_shift - y_shift)

    a, b = tree_map(lambda *own: join(backend, list(own), -2), moved(first), moved(second))
    return Reduced(a, b, x_shift, y_shift)


def combine(backend: Backend, first: Reduced, second: Reduced) -> Reduced:
    both = stacked(backend, first, second)
    return Reduced(*rotate(backend, both.a, both.b), *both[2:])


def as_problem(backend: Backend, reduced: Reduced) -> Problem:
    """Rows of equal weight, still less the shifts, whose intercept's column is ones again."""
    xp, ones, rows = backend.xp, reduced.a[..., :1], reduced.a.shape[-2]
    size = norm(backend, ones)
    unit, level = ones / nonzero(backend, size), rows**-0.5
    # A reflection takes that column to a constant one. Its entries are real, and its first alone
    # is not zero.
    sign = xp.where(real(backend, unit[..., :1, :]) < 0, -level, xp.full_like(size, level))
    mirror = unit + sign

    def reflected(array: Array) -> Array:
        array = array - mirror * (2 * backend.inner(mirror, array) / backend.inner(mirror, mirror))
        return array / (-sign * nonzero(backend, size))

    weights = xp.broadcast_to(size * size / rows, (*size.shape[:-2], rows, 1))
    return Problem(reflected(reduced.a[..., 1:]), reflected(reduced.b), weights)
