"""The range of x that a fit can use, and x brought into it."""

from lsq_xp._backends.base import Backend
from lsq_xp._problem import (
    Array,
    Options,
    Problem,
    batch_shape,
    tree_map,
)
from lsq_xp._solver.arrays import real
from lsq_xp._solver.design import Design

# Series that are looked at first, to see whether they cover every row between them.
FEW = 64


def extent(backend: Backend, x: Array, usable: Array | None) -> tuple[Array, Array]:
    """The middle of the finite, usable x, and half their range, or one if that is zero."""
    xp, x = backend.xp, backend.constant(x)
    least, most = xp.min(x, axis=-2, keepdims=True), xp.max(x, axis=-2, keepdims=True)
    if usable is not None or not backend.certainly(xp.isfinite(most - least)):
        counted = xp.isfinite(x) if usable is None else xp.isfinite(x) & usable
        least = xp.min(xp.where(counted, x, xp.inf), axis=-2, keepdims=True)
        most = xp.max(xp.where(counted, x, -xp.inf), axis=-2, keepdims=True)
    middle, half = xp.where(most >= least, most / 2 + least / 2, 0.0), most / 2 - least / 2
    return middle, xp.where(half > 0, half, 1.0)


def used_rows(backend: Backend, options: Options, problem: Problem) -> Array | None:
    """For each x, the rows that any of its series can use, or `None` if that is all of them."""
    xp, sharers = backend.xp, batch_shape(problem)[1]

    def among(count: int) -> Array | None:
        some = tree_map(lambda a: a if a.shape[1] <= count else a[:, :count, ...], problem)
        usable = Design(backend, options, some, options.bits).usable
        usable = None if usable is None else xp.any(usable, axis=1, keepdims=True)
        return None if usable is None or backend.certainly(usable) else usable

    return None if sharers > FEW and among(FEW) is None else among(sharers)


def frame_of(backend: Backend, options: Options, problem: Problem, low: Array | None) -> Array:
    """For each x, a column that covers its usable rows: a centre in two parts, and a half-width."""
    xp, x = backend.xp, real(backend, backend.cast(problem.X, options.dtype))
    usable = used_rows(backend, options, problem)
    centre, half = extent(backend, x, usable)
    nudge = xp.zeros_like(centre)
    if low is not None:
        nudge, half = extent(backend, (x - centre) + low, usable)
    return xp.concat([centre, nudge, half], axis=-2)


def in_frame(frame: Array, x: Array, low: Array | None) -> Array:
    """x, moved and scaled so that the frame is [-1, 1]."""
    moved = x - frame[..., :1, :]
    moved = moved - frame[..., 1:2, :] if low is None else (moved + low) - frame[..., 1:2, :]
    return moved / frame[..., 2:, :]
