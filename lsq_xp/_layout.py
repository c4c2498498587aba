"""Folding any broadcast batch into the four axes of a `Problem`, and unfolding its results."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lsq_xp._problem import Array, Options, Problem, Solution, tree_map


class Layout:
    """Sorts batch axes by what varies along them.

    Where the design varies they become P. Where only the weights or the penalty do, Q. Where only
    y does, they become more targets of one problem, unless `separate` sends those to Q as well.
    All arrays come with the same number of axes, the last two being a matrix. Any beyond the
    fields of a `Problem` count like the weights.
    """

    def __init__(self, xp: Any, problem: tuple[Array | None, ...], *, separate: bool) -> None:
        self.xp = xp
        shapes = [tuple(array.shape[:-2]) for array in problem if array is not None]
        self.batch = tuple(np.broadcast_shapes(*shapes))
        self.targets: int = problem[1].shape[-1]  # type: ignore[union-attr]
        others = shapes[1:] if separate else shapes[2:]
        groups: tuple[list[int], ...] = [], [], []
        for axis in range(len(self.batch)):
            own = any(shape[axis] != 1 for shape in others)
            groups[0 if shapes[0][axis] != 1 else 1 if own else 2].append(axis)
        self.designs, self.sharers, self.merged = groups
        rows = len(self.batch)
        self.order = (*self.designs, *self.sharers, rows, *self.merged, rows + 1)

    def fold(self, array: Array) -> Array:
        shape, lengths = list(array.shape), []
        for group in self.designs, self.sharers:
            if any(shape[axis] != 1 for axis in group):
                for axis in group:
                    shape[axis] = self.batch[axis]
            lengths.append(math.prod(shape[axis] for axis in group))
        if tuple(shape) != tuple(array.shape):
            array = self.xp.broadcast_to(array, tuple(shape))
        columns = math.prod(shape[axis] for axis in self.merged) * shape[-1]
        # XLA folds a transposition into the next product only if it has no axis of length one.
        long = [axis for axis, length in enumerate(shape) if length != 1]
        order = tuple(long.index(axis) for axis in self.order if axis in long)
        if order != tuple(sorted(order)):
            array = self.xp.reshape(array, tuple(shape[axis] for axis in long))
            array = self.xp.permute_dims(array, order)
        return self.xp.reshape(array, (*lengths, shape[-2], columns))

    def unfold(self, array: Array, *, per_target: bool = True) -> Array:
        """Restore the batch axes. A result that is not `per_target` has length 1 on merged ones."""
        lengths = [*self.batch, array.shape[-2], self.targets if per_target else array.shape[-1]]
        for axis in () if per_target else self.merged:
            lengths[axis] = 1
        array = self.xp.reshape(array, tuple(lengths[axis] for axis in self.order))
        return self.xp.permute_dims(array, tuple(self.order.index(i) for i in range(len(lengths))))


def solve_mapped(
    xp: Any, solve: Callable[[Problem], Solution], options: Options, problem: Problem
) -> Solution:
    """Solve a problem to which `vmap` has added a leading axis, as one larger batch."""
    layout = Layout(xp, problem, separate=options.omit)
    found = solve(tree_map(layout.fold, problem))
    shared = tree_map(partial(layout.unfold, per_target=False), found[4:])
    return Solution(*tree_map(layout.unfold, found[:4]), *shared)


def with_axes(array: Array, axes: int) -> Array:
    """The array with leading axes of length one, up to `axes` in all."""
    return array[(None,) * (axes - array.ndim) + (...,)]
