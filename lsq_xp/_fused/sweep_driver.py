"""Running the sweep kernel over the rows of NumPy arrays with the four axes of a `Problem`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lsq_xp import _threads
from lsq_xp._fused.algebra import STRETCH
from lsq_xp._fused.lanes import WIDTH
from lsq_xp._fused.memory import Plan, point, readable
from lsq_xp._fused.sweep import sweep
from lsq_xp._problem import batch_shape, tree_map

# A task is this many elements, but no more stretches than can be added up without losing digits.
TASK = 2**20
MOST_STRETCHES = 128
# Vectors in a panel. Without a Gram matrix to reuse it, it should fit the first-level cache.
PANEL = 512


class Pass(NamedTuple):
    """What to sweep. The residual is that of `coef` after the shifts and the weights."""

    X: Any
    y: Any
    weights: Any = None
    x_shift: Any = None
    y_shift: Any = None
    coef: Any = None


class Totals(NamedTuple):
    gram: Any
    products: Any  # of each residual, and then the roots, with the features, residuals and roots
    magnitude: Any  # of each target, and then the count of usable rows


def run_sweep(arrays: Pass, threads: int, *, gram: bool = False, **flags: bool) -> Totals:
    """Sum over the rows. The tasks, and so the bits, do not depend on the number of threads."""
    (length, columns), targets = arrays.X.shape[-2:], arrays.y.shape[-1]
    batch, width = batch_shape(arrays), columns + targets
    rows = STRETCH if gram else min(STRETCH, max(16, PANEL // width // 8 * 8))
    flags |= {"centre": arrays.x_shift is not None, "with_coef": arrays.coef is not None}
    plan = Plan(rows, columns, targets, columns * gram, with_gram=gram, **flags)
    # Every pass cuts the rows alike, so that an embedded design can keep its blocks.
    size = WIDTH * STRETCH * min(MOST_STRETCHES, -(-TASK // (WIDTH * STRETCH * width)))
    starts, gram_size = range(0, length, size), columns * plan.gram_pitch * gram

    def start() -> Callable[[tuple[int, int, int]], np.ndarray]:
        job, scratch = plan.start()
        area = {name: scratch[place] for name, place in plan.areas.items()}
        solution = area["solution"][: targets * plan.pitch].reshape(targets, plan.pitch, WIDTH)
        sums = (
            area["gram"][:gram_size],
            area["gradient"][: (targets + 1) * plan.pitch],
            area["raw"][: targets + 1],
        )

        def work(task: tuple[int, int, int]) -> np.ndarray:
            p, q, first = task
            stretch = tree_map(lambda a: a[..., first : first + size, :], arrays[:3])
            own = tree_map(
                lambda a: a[p % len(a), q % a.shape[1]], Pass._make(stretch + arrays[3:])
            )
            operands = {"X": own.X, "y": own.y, "weights": own.weights}
            held = {k: readable(a[None]) for k, a in operands.items() if a is not None}
            for name, array in held.items():
                point(job, name, array)
            if own.x_shift is not None:
                area["mean"][:columns], area["mean"][columns:width] = own.x_shift.T, own.y_shift.T
            if own.coef is not None:
                solution[:, :columns] = own.coef.T[..., None]
            sweep(job, scratch.ctypes.data, 0, min(size, length - first))
            return np.einsum("ij->i", np.concatenate(sums))

        return work

    tasks = [(p, q, first) for p, q in np.ndindex(batch) for first in starts]
    # NumPy sums pairwise along a contiguous axis.
    total = (
        np.stack(_threads.run(start, tasks, threads), axis=-1)
        .reshape(-1, *batch, len(starts))
        .sum(axis=-1)
    )
    lower, products, magnitude = np.split(
        np.moveaxis(total, 0, -1), [gram_size, -targets - 1], axis=-1
    )
    square = None
    if gram:
        lower = np.tril(lower.reshape(*batch, columns, -1)[..., :columns])
        square = lower + np.tril(lower, -1).mT
    return Totals(square, products.reshape(*batch, targets + 1, -1), magnitude[..., None, :])
