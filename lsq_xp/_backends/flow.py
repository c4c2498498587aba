"""Branches and loops for an eager library: on values, over a batch and along an axis."""

import contextlib
import math
import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any, TypeVar

import numpy as np

from lsq_xp._backends.algebra import Algebra
from lsq_xp._problem import (
    Array,
    batch_shape,
    pairwise,
    spans,
    tree_map,
)

T = TypeVar("T")


class Flow(Algebra):
    def context(self) -> contextlib.AbstractContextManager[Any]:
        """Local settings under which all the work runs. NaN is expected there, so it is quiet."""
        return np.errstate(all="ignore")

    def run(
        self,
        function: Callable[..., T],
        static: tuple[Any, ...],
        core: tuple[int, ...],
        *arrays: Any,
    ) -> T:
        """Call `function(self, *static, *arrays)`, compiled if the library compiles.

        `core` says how many of each array's last axes are not batch axes.
        """
        with self.context():
            return function(self, *static, *arrays)

    def concrete(self, array: Array) -> bool:
        """Whether the values can be read."""
        return True

    def certainly(self, condition: Array) -> bool:
        """True if `condition` holds everywhere and that is cheap to find out. It saves work."""
        return self.concrete(condition) and bool(self.xp.all(condition))

    def when(self, condition: Array, compute: Callable[[], Array], otherwise: Array) -> Array:
        """`where(condition, compute(), otherwise)`, skipping the computation if none needs it."""
        return (
            otherwise
            if self.certainly(~condition)
            else self.xp.where(condition, compute(), otherwise)
        )

    def after(self, earlier: Array | None, array: Array) -> Array:
        """The same array. What is made from it does not start until `earlier` is ready."""
        return array

    def at_most(self, counts: Array, bound: int) -> int:
        """A number that no count exceeds, and `bound` if shapes may not depend on values."""
        return int(self.xp.max(counts)) if self.concrete(counts) else bound

    def repeat(self, body: Callable[[T], T], state: T, again: Callable[[T], Array], most: int) -> T:
        """Apply `body` while `again(state)` holds, up to `most` times."""
        for _ in range(most):
            wanted = again(state)
            if self.concrete(wanted) and not wanted:
                break
            state = body(state)
        return state

    def refine(self, body: Callable[[T], T], state: T, again: Callable[[T], Array], most: int) -> T:
        """Like `repeat`, but `body` runs once at least, and need not run again."""
        return self.repeat(body, body(state), again, most - 1)

    def each(self, function: Callable[[Any], T], items: list[Any], elements: int) -> Iterable[T]:
        """Map over independent pieces of a batch, whose matrices have this many `elements`."""
        return map(function, items)

    def in_pieces(self, solve: Callable[[Any], T], problem: tuple[Any, ...], size: int) -> T:
        """Solve `size` problems at a time, and join the results."""
        designs, sharers = batch_shape(problem)
        size = max(size, 1)
        if designs * sharers <= size:
            return solve(problem)
        places = [(p, q) for p in spans(designs, size // sharers) for q in spans(sharers, size)]
        pieces = self.each(
            lambda place: solve(tree_map(partial(_cut, *place), problem)),
            places,
            math.prod(problem[0].shape[-2:]),
        )
        whole: Any = None
        for (p, q), piece in zip(places, pieces, strict=True):
            if whole is None:
                whole = tree_map(
                    lambda a: self.full((designs, sharers, *a.shape[2:]), 0, a.dtype), piece
                )
            tree_map(lambda a, part, p=p, q=q: a.__setitem__((p, q, ...), part), whole, piece)
        return whole

    def redo(
        self,
        mask: Array,
        solve: Callable[[Any], T],
        inputs: Any,
        results: T,
        size: int | None,
        *,
        dense: bool = False,
    ) -> T:
        """Where `mask`, of shape (P, Q), holds, replace `results` by `solve(inputs)`.

        Only those are worked on, `size` at a time or all at once. `results` may be overwritten.
        `dense` says that most problems may be wanted, so that pieces should not be made small.
        """
        xp = self.xp
        if not self.concrete(mask):
            return self.select(mask, solve(inputs), results)
        (flat,) = xp.nonzero(xp.reshape(mask, (-1,)))
        count = flat.shape[0]
        size = count if size is None else max(size, 1)
        if count == math.prod(mask.shape) and count <= size:
            return solve(inputs)
        places = [(flat[s] // mask.shape[1], flat[s] % mask.shape[1]) for s in spans(count, size)]
        pieces = self.each(
            lambda place: solve(tree_map(partial(self.take, *place), inputs)),
            places,
            math.prod(inputs[0].shape[-2:]),
        )
        for place, piece in zip(places, pieces, strict=True):
            tree_map(partial(self.put, *place), results, piece)
        return results

    def mend(self, mask: Array, solve: Callable[[Any], T], inputs: Any, results: T, size: int) -> T:
        """A `redo` that can be differentiated. `results` may be broadcast, and are left alone."""
        if self.concrete(mask) and not self.xp.any(mask):
            return results
        return self.redo(mask, solve, inputs, self.select(mask, results, results), size)

    def in_blocks(
        self, function: Callable[..., T], arrays: tuple[Any, ...], axis: int, size: int
    ) -> T:
        """Call `function` on up to `size` entries of an axis at a time, and join along it."""
        parts = list(_blockwise(function, arrays, axis, size))
        if len(parts) == 1:
            return parts[0]
        return tree_map(lambda *own: self.xp.concat(own, axis=axis), *parts)

    def reduce_blocks(
        self, function: Callable[..., T], combine: Callable[[T, T], T], arrays: tuple[Any, ...],
        size: int,
    ) -> T:  # fmt: skip
        """Call `function` on up to `size` rows at a time, and combine the results."""
        return pairwise(combine, _blockwise(function, arrays, -2, size))

    def add_spans(
        self, function: Callable[[Any], T], blocks: list[slice], breadth: int, large: bool
    ) -> T:
        """The sum of `function` over slices of an axis that has `breadth` elements to an entry.

        It is pairwise, unless the terms are too `large` to hold several.
        """
        fold = reduce if large else pairwise
        return fold(partial(tree_map, operator.iadd), map(function, blocks))

    def add_terms(
        self, term: Callable[[Any], Array], total: Array, counts: Array, most: int, *, smooth: bool
    ) -> Array:
        """Add `term(i)` for each i under the largest count. `smooth` allows derivatives."""
        for turn in range(self.at_most(counts, most)):
            total = total + term(turn)
        return total

    def select(self, mask: Array, new: T, old: T) -> T:
        def chosen(new: Array, old: Array) -> Array:
            return self.xp.where(mask[..., None, None], self.cast(new, old.dtype), old)

        return tree_map(chosen, new, old)

    def take(self, p: Array, q: Array, array: Array) -> Array:
        """The problems at these places, along P. An array shared by all stays shared."""
        designs, sharers = array.shape[:2]
        if designs * sharers == 1:
            return array
        # Indexing by arrays is in the standard only when every axis has one.
        flat = self.xp.reshape(array, (designs * sharers, 1, *array.shape[2:]))
        return self.xp.take(flat, p % designs * sharers + q % sharers, axis=0)

    def put(self, p: Array, q: Array, array: Array, values: Array) -> None:
        """The inverse of `take`, for places in ascending order."""
        designs, sharers = array.shape[:2]
        wanted, every = p * sharers + q, self.arange(designs * sharers)
        found = self.xp.clip(self.xp.searchsorted(wanted, every), max=wanted.shape[0] - 1)
        mask = self.xp.reshape(self.xp.take(wanted, found) == every, (designs, sharers))
        array[mask] = values[:, 0, ...]


def _blockwise(
    function: Callable[..., T], arrays: tuple[Any, ...], axis: int, size: int
) -> Iterable[T]:
    if arrays[0].shape[axis] <= max(size, 1):
        yield function(*arrays)
        return
    for span in spans(arrays[0].shape[axis], size):
        key = (..., span, *(slice(None),) * (-1 - axis))
        yield function(*tree_map(operator.itemgetter(key), arrays))


def _cut(p: slice, q: slice, array: Array) -> Array:
    whole = slice(None)
    if tuple(array.shape[:2]) == (1, 1):
        return array
    return array[p if array.shape[0] > 1 else whole, q if array.shape[1] > 1 else whole, ...]
