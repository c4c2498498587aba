"""What the curves that are linear in their parameters share: from x to a design, and its solve."""

from collections.abc import Callable
from typing import Any, TypeVar

from lsq_xp._backends.base import Backend
from lsq_xp._fused.scope import LONGEST
from lsq_xp._problem import (
    Array,
    Embedded,
    Options,
    Problem,
    Solution,
    leaves,
)
from lsq_xp._solver import ladder
from lsq_xp._solver.arrays import padded, real

T = TypeVar("T")
# One series with more samples than this is embedded a block at a time. The kernels for batches,
# which read a design whole, stop well short of it.
LONG = 4 * LONGEST
# Of its design, this many elements are kept between passes, and the rest is made again.
KEPT = 2**23
# A group of designs is this many pieces, which repays a call to a kernel.
GROUPED = 2


def guarded(backend: Backend, embed: Callable[..., Array], x: Array, *others: Any) -> Array:
    """An embedding, whose row is NaN or infinite just where x is."""
    xp, x = backend.xp, real(backend, x)
    finite = xp.isfinite(x)
    if backend.certainly(finite):
        return embed(x, *others)
    return xp.where(finite, embed(xp.where(finite, x, 0.0), *others), backend.constant(x))


def streams(backend: Backend, problem: Problem, *others: Array | None) -> bool:
    single = tuple(problem.X.shape[:2]) == (1, 1) and problem.X.shape[-2] > LONG
    return single and not backend.differentiates(leaves((problem, others)))


def solve_embedded(
    backend: Backend, options: Options, embed: Callable[..., Array], problem: Problem,
    low: Array | None, *settings: Array,
) -> Solution:  # fmt: skip
    """Fit `embed(x, low)`, which also depends on `settings`, where `problem.X` holds x."""

    def design(x: Array, low: Array | None) -> Array:
        return backend.cast(guarded(backend, embed, x, low), options.dtype)

    if streams(backend, problem, low, *settings):
        X = Embedded(design, problem.X, low, room=0 if backend.compiles else KEPT)
        return ladder.solve(backend, options, problem._replace(X=X))
    problem = problem._replace(X=design(problem.X, low))
    rows, columns = problem.X.shape[-2:]
    if rows < columns:  # too few points leave a curve undetermined, as absent rows would
        ones = backend.full((1, 1, rows, 1), 1.0, backend.floating(options.bits))
        weights = ones if problem.weights is None else problem.weights
        X, y, weights = (padded(backend, a, columns) for a in (*problem[:2], weights))
        problem = Problem(X, y, weights, problem.alpha)
    return ladder.solve(backend, options, problem)


def in_groups(
    backend: Backend, solve: Callable[[Any], T], inputs: tuple[Any, ...], columns: int
) -> T:
    """Where each series has an x of its own, make and solve the designs of a few at a time."""
    designs, _, rows, _ = inputs[0].shape
    if designs == 1:
        return solve(inputs)
    return backend.in_pieces(solve, inputs, GROUPED * backend.piece // (rows * columns))
