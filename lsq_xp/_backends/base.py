"""A backend: the few primitives in which array libraries differ.

This one runs on any eager Array API library. Those of particular libraries override what they can
do better. This module adds control flow to the arrays and linear algebra of its two parents.
"""

import contextlib
import math
import operator
import os
import platform
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np

from lsq_xp._backends.algebra import Algebra
from lsq_xp._cost.profile import Profile, active
from lsq_xp._cost.sizes import Traits
from lsq_xp._problem import (
    Array,
    Options,
    Problem,
    Solution,
    batch_shape,
    pairwise,
    spans,
    tree_map,
)
from lsq_xp._status import DOUBTFUL, OK, Status

T = TypeVar("T")
CPU = f"{platform.machine()} with {os.cpu_count()} cores"


@dataclass(frozen=True)
class Callback:
    """A caller's function. Two are equal if a compiled program for one serves the other."""

    function: Callable[..., Any] = field(compare=False)
    key: Any = field(default_factory=object)
    traced: bool = False  # it closes over arrays that may be differentiated


class Backend(Algebra):
    # Temporaries are kept near this many elements, by working in pieces.
    piece = 2**19
    # A larger batch than this is refined just once, for a loop would cost more than it saves.
    most_refined: float = math.inf
    # Whether problems that an economy of the Gram rung fails are worth a second try without it.
    retries = True
    routes: tuple[str, ...] = "blocks", "shared", "qr"
    # Whether the library differentiates automatically.
    automatic = False
    # Whether each operation of a call is compiled, and no shape may depend on a value.
    compiles = False
    CODES = range(DOUBTFUL, len(Status))

    def worker(self) -> "Backend":
        """The backend that does this one's arithmetic."""
        return self

    def for_first_rung(self) -> "Backend":
        """The backend for work that is never differentiated."""
        return self

    def for_rare_work(self) -> "Backend":
        """The backend for the later rungs, where speed matters less than the time to compile."""
        return self

    def tally(self, status: Array, settled: bool = False) -> dict[int, int]:
        """How many times each status occurs, if it does.

        `settled` says that they come straight from the call's one climb of the ladder.
        """
        if not self.any_nonzero(status):
            return {OK: math.prod(status.shape)}
        counts = {code: int(self.xp.count_nonzero(status == code)) for code in self.CODES}
        return {code: count for code, count in counts.items() if count}

    def any_nonzero(self, array: Array) -> bool:
        return bool(self.xp.any(array != 0))

    def in_doubt(self, status: Array) -> bool:
        """False only if no problem needs the next rung."""
        return not self.certainly(status != DOUBTFUL)

    def may_hold_nan(self, array: Array) -> bool:
        """False only if the array is known to hold none."""
        return not self.concrete(array) or not self.certainly(array == array)

    # Routes through the first rung

    def traits(self) -> Traits:
        library = self.xp.__name__.rpartition(".")[2]
        return Traits(library, "cpu", self.piece, self.routes, self.careful_bits(32))

    def device_name(self) -> str:
        return CPU

    def costs(self) -> tuple[Traits, Profile]:
        """What the cost model needs to know."""
        traits = self.traits()
        return traits, active(traits, self.device_name())

    def to_device(self, array: np.ndarray, dtype: Any) -> Array:
        """Like `asarray`, but the copy is made now."""
        return self.asarray(array, dtype)

    def wait(self, array: Array) -> None:
        """Return when an array has been computed."""
        self.any_nonzero(array)

    def delegate(
        self, solve: Callable[..., Solution], options: Options, problem: Problem
    ) -> Solution | None:
        """The result of `solve` on another backend, if one does this one's work."""
        return None

    def shortcut(self, options: Options, problem: Problem) -> Solution | None:
        """The coefficients and status of a small unweighted problem, if there is a quick way."""
        return None

    def fused(self, options: Options, problem: Problem) -> Solution:
        """The whole rung in one kernel, for a backend that lists such a route."""
        raise NotImplementedError

    def swept(self, _: "Backend", options: Options, problem: Problem) -> Any:
        """A `Design` with faster passes over the data, for a backend that lists that route."""
        raise NotImplementedError

    def block(self) -> int:
        """The elements in a temporary of work that is mostly large matrix products."""
        return 2**22 if self.traits().kind == "cpu" else 2**26

    def batch_piece(self, expands: bool) -> int:
        """The elements in a piece of the first rung, which may expand a shared design."""
        return self.piece

    # Control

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
        """Call `function` on up to `size` entries of an axis at a time, and join along that axis."""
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

    def add_terms(
        self, term: Callable[[Any], Array], total: Array, counts: Array, most: int, *, smooth: bool
    ) -> Array:
        """Add `term(0)`, `term(1)` and so on, up to the largest count. `smooth` allows derivatives."""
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

    def constant(self, array: Array) -> Array:
        """The same values, which no derivative passes through."""
        return array

    def differentiates(self, arrays: tuple[Array | None, ...]) -> bool:
        """Whether a derivative with respect to any of these arrays may be asked for."""
        return False

    def with_derivative(self, value: T, surrogate: Callable[..., T], *arrays: Any) -> T:
        """A `value` made from constants, with the derivatives of `surrogate(*arrays)`.

        The surrogate is called only for a derivative, so it must close over no array.
        """
        return value

    def slope(self, function: Callable[[Array], Array], point: Array) -> Array:
        """The derivative of `function(point + t)` by the scalar t, if `automatic` holds."""
        raise NotImplementedError

    def callback(self, function: Callable[..., Any], *examples: Any) -> Callback:
        """A caller's function, fit to be a static argument of `run`."""
        return Callback(function)

    def differentiable(
        self, solve: Callable[..., Solution], options: Options, problem: Problem
    ) -> Solution:
        """`solve(self, options, problem)`, with the derivatives of `_solver/derivative.py`."""
        return solve(self, options, problem)


class IndexedBackend(Backend):
    """A library that can read and write through arrays of indices, as NumPy does."""

    def take(self, p: Array, q: Array, array: Array) -> Array:
        designs, sharers = array.shape[:2]
        return array if designs * sharers == 1 else array[p % designs, q % sharers][:, None]

    def put(self, p: Array, q: Array, array: Array, values: Array) -> None:
        array[p, q] = self.cast(values[:, 0], array.dtype)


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
