"""Rows reduced by QR to a few that pose the same problem, for every penalty.

The rows of `[1, X - x_shift]` and `y - y_shift`, weighted, are rotated so that all but a few are
zero. Only the shifts are large, so data far from the origin keep their digits.
"""

from typing import NamedTuple

from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array, Options, Problem, pairwise, tree_map
from lsq_xp._solver.arrays import join, nonzero, norm, real, square
from lsq_xp._solver.design import Design
from lsq_xp._solver.householder import long_qr
from lsq_xp._solver.qr import ASPECT


class Reduced(NamedTuple):
    a: Array  # (R, 1 + M), where R is more than 1 + M
    b: Array  # (R, K)
    x_shift: Array  # (1, M)
    y_shift: Array  # (1, K)


def rotate(backend: Backend, a: Array, b: Array) -> tuple[Array, Array]:
    """A target that is not finite spoils only its own column."""
    xp, order, targets = backend.xp, a.shape[-1], b.shape[-1]
    if targets > order:  # what the design cannot reach of each target is kept as its norm
        q, r = long_qr(backend, a)
        along = backend.inner(q, b)
        rest = norm(backend, b - backend.multiply(q, along))
        return _padded(backend, r, order + 1), join(
            backend, [_padded(backend, along, order), rest], -2
        )
    finite = xp.all(xp.isfinite(b), axis=-2, keepdims=True)
    both = join(backend, [a, b if backend.certainly(finite) else xp.where(finite, b, 0.0)], -1)
    r = _padded(backend, long_qr(backend, both, basis=False)[1], order + targets)
    return r[..., :order], xp.where(finite, r[..., order:], xp.nan)


def _padded(backend: Backend, array: Array, rows: int) -> Array:
    if array.shape[-2] == rows:
        return array
    zeros = backend.full((1, 1, rows - array.shape[-2], array.shape[-1]), 0.0, array.dtype)
    return join(backend, [array, zeros], -2)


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

    a, b = pairwise(merge, map(of_rows, design.spans(ASPECT * order)))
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
