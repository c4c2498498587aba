"""Rows reduced by QR to a few that pose the same problem, for every penalty.

The rows of `[1, X - x_shift]` and `y - y_shift`, weighted, are rotated so that all but a few are
zero. Only the shifts are large, so data far from the origin keep their digits.
"""

from functools import partial
from typing import NamedTuple

from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array, Options, Problem, pairwise, spans, tree_map
from lsq_xp._solver.arrays import join, nonzero, norm, real
from lsq_xp._solver.design import Design
from lsq_xp._solver.householder import merge_rows, reduce_rows
from lsq_xp._solver.qr import ASPECT


class Reduced(NamedTuple):
    a: Array  # (2 + M, 1 + M)
    b: Array  # (2 + M, K)
    x_shift: Array  # (1, M)
    y_shift: Array  # (1, K)


def reduce_block(
    backend: Backend, options: Options, problem: Problem, bits: int
) -> tuple[Reduced, Array]:
    """The reduction, and the count of usable rows."""
    options = options._replace(intercept=True)
    design = Design(backend, options, problem, bits, larger=not problem.tall)  # always by rows
    order = design.columns + 1

    def of_rows(rows: slice) -> tuple[Array, Array]:
        roots = backend.cast(design.roots[..., rows, :], design.dtype)
        a = join(backend, [roots, design.block(rows)], -1)
        return reduce_rows(backend, a, design.targets(rows), rest=True)

    most = backend.piece // (design.batch[0] * (order + problem.y.shape[-1]))
    blocks = spans(design.rows, max(most, 8 * ASPECT * order))
    a, b = pairwise(partial(merge_rows, backend, rest=True), map(of_rows, blocks))
    return Reduced(a, b, *design.means), design.count


def stacked(backend: Backend, first: Reduced, second: Reduced) -> Reduced:
    """The rows of both, about their common mean. Any batch axes broadcast."""
    sizes = [norm(backend, own.a[..., :1]) for own in (first, second)]
    share = backend.square(sizes[1] / nonzero(backend, backend.xp.hypot(*sizes)))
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
    return Reduced(*reduce_rows(backend, both.a, both.b, rest=True), *both[2:])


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
