"""Loops and branches in XLA, arranged so that a sharded batch never leaves its devices."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from lsq_xp._backends.jax_.primitives import JaxPrimitives
from lsq_xp._problem import Array, batch_shape, tree_map

T = TypeVar("T")

# A hard problem costs up to sixty easy ones, and so does each empty place in its piece. This share
# of the batch keeps one alone under a fifth of the time, and the loop over all of them short.
SHARE = 512
# Pieces smaller than this many elements would be all overhead.
SMALLEST_PIECE = 2**10
# Elements of a shared design that are expanded at once, for problems with weights of their own.
EXPANDED = 2**22
# A loop that can be differentiated has a fixed count of turns: this many, for a batch to be mended.
MENDED_PIECES = 32
# On one CPU a long pass is a loop over blocks of about this many elements, since XLA would copy the
# whole design to centre it or to cut it into runs. Their length is a multiple of the next number.
CACHED, SHORTEST_SPAN, FEWEST_SPANS = 2**17, 2**11, 6


def _varying_like(flag: Array, tree: Any) -> Any:
    """The same values. Under `shard_map` their types now vary over the mesh like `flag`."""
    return jax.tree.map(lambda a: jnp.where(flag, a, a), tree)


class _Shards:
    """A batch seen as one row of problems for each device, so that indexing stays within a row."""

    def __init__(self, backend: JaxPrimitives, batch: tuple[int, int]) -> None:
        self.batch = batch
        self.count = backend.shards(batch[0] if batch[0] > 1 else batch[1])
        self.length = batch[0] * batch[1] // self.count

    def split(self, array: Array) -> Array:
        return array.reshape(self.count, -1, *array.shape[2:])

    def take(self, places: Array, array: Array) -> Array:
        """The problems at these places of each row, along P."""
        designs, sharers = array.shape[:2]
        if designs * sharers == 1:
            return array
        if designs < self.batch[0]:
            found = array[0][places % sharers]
        else:
            places = places // (self.batch[1] // sharers)
            found = jax.vmap(lambda row, own: row.at[own].get(mode="clip"))(
                self.split(array), places
            )
        return found.reshape(-1, 1, *array.shape[2:])

    def cut(self, start: Array, size: int, array: Array) -> Array:
        """`take` for consecutive places."""
        if array.shape[:2] != self.batch:
            return self.take(jnp.broadcast_to(start + jnp.arange(size), (self.count, size)), array)
        return lax.dynamic_slice_in_dim(self.split(array), start, size, 1).reshape(
            -1, 1, *array.shape[2:]
        )

    def put(self, places: Array, rows: Array, values: Array) -> Array:
        values = jnp.broadcast_to(values, (places.size, 1, *rows.shape[2:])).astype(rows.dtype)
        return jax.vmap(lambda row, own, new: row.at[own].set(new, mode="drop"))(
            rows, places, self.split(values)
        )

    def join(self, rows: Array) -> Array:
        return rows.reshape(*self.batch, *rows.shape[2:])


class Control(JaxPrimitives):
    most_refined = 63  # XLA copies the data into a loop
    retries = False  # every rung is compiled, whether it runs or not

    def _loop(
        self, body: Callable[[T], T], state: T, go: Callable[[Array, T], Array], flag: Array
    ) -> T:
        def start(array: Array | None, shape: Any) -> Array:
            if shape is None:
                return None
            return jnp.broadcast_to(0 if array is None else array, shape.shape).astype(shape.dtype)

        body = jax.jit(body)  # traced once for both uses
        state = jax.tree.map(start, state, jax.eval_shape(body, state), is_leaf=lambda a: a is None)
        carry = _varying_like(flag, (0, state))
        return lax.while_loop(lambda c: go(*c), lambda c: (c[0] + 1, body(c[1])), carry)[1]

    def repeat(self, body: Callable[[T], T], state: T, again: Callable[[T], Array], most: int) -> T:
        return self._loop(body, state, lambda turn, s: (turn < most) & again(s), again(state))

    def refine(self, body: Callable[[T], T], state: T, again: Callable[[T], Array], most: int) -> T:
        return self._loop(
            body, state, lambda turn, s: (turn == 0) | (turn < most) & again(s), again(state)
        )

    def when(self, condition: Array, compute: Callable[[], Array], otherwise: Array) -> Array:
        needed = condition.any()
        otherwise = _varying_like(needed, otherwise)
        return lax.cond(
            needed, lambda: jnp.where(condition, compute(), otherwise), lambda: otherwise
        )

    def after(self, earlier: Array | None, array: Array) -> Array:
        # jaxlib deadlocks when every CPU thread is in a batched LAPACK call of its own. XLA drops
        # its own barriers before it schedules, so this is a true dependence that changes nothing.
        if earlier is None:
            return array
        return jnp.where(abs(lax.stop_gradient(earlier)).ravel()[0] + 1 == 0, 0, array)

    def batch_piece(self, expands: bool) -> int:
        return EXPANDED if expands else self.piece

    def in_pieces(self, solve: Callable[[Any], T], problem: tuple[Any, ...], size: int) -> T:
        shards = _Shards(self, batch_shape(problem))
        if shards.length <= max(size, 1):
            return solve(problem)
        pieces = -(-shards.length // max(size, 1))
        size = -(-shards.length // pieces)

        @jax.jit  # traced once for both uses
        def solved(start: Array, problem: Any) -> T:
            return solve(tree_map(partial(shards.cut, start, size), problem))

        def piece(turn: Array, rows: T) -> T:
            start = jnp.minimum(
                turn * size, shards.length - size
            )  # the last overlaps its neighbour
            return tree_map(
                lambda old, new: lax.dynamic_update_slice_in_dim(old, shards.split(new), start, 1),
                rows,
                solved(start, problem),
            )

        shapes = jax.eval_shape(solved, jnp.minimum(0, 0), problem)
        empty = tree_map(
            lambda s: jnp.zeros((shards.count, shards.length, *s.shape[2:]), s.dtype), shapes
        )
        return tree_map(shards.join, lax.fori_loop(0, pieces, piece, empty))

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
        shards, needed = _Shards(self, mask.shape), mask.any()
        results = _varying_like(needed, results)
        rows, columns = inputs[0].shape[-2:]
        share = max(shards.length // SHARE, SMALLEST_PIECE // (rows * columns), 1)
        size = (
            shards.length if size is None else min(shards.length if dense else share, max(size, 1))
        )

        def all_at_once() -> T:
            return self.select(mask, solve(inputs), results)

        def piece_by_piece() -> T:
            seen = jnp.cumsum(shards.split(mask), axis=1, dtype=jnp.int32)

            def piece(turn: Array, rows: T) -> T:
                wanted = turn * size + 1 + jnp.arange(size, dtype=jnp.int32)
                # Past a row's last the place is out of range: it is read clipped, and not written.
                places = jax.vmap(lambda row: jnp.searchsorted(row, wanted))(seen)
                found = solve(tree_map(partial(shards.take, places), inputs))
                return tree_map(partial(shards.put, places), rows, found)

            turns = -(-seen[:, -1].max() // size)
            return tree_map(
                shards.join, lax.fori_loop(0, turns, piece, tree_map(shards.split, results))
            )

        return lax.cond(
            needed, all_at_once if size >= shards.length else piece_by_piece, lambda: results
        )

    def mend(self, mask: Array, solve: Callable[[Any], T], inputs: Any, results: T, size: int) -> T:
        shards, needed = _Shards(self, mask.shape), mask.any()
        results = _varying_like(needed, self.select(mask, results, results))
        size = -(-shards.length // MENDED_PIECES)

        def piece_by_piece() -> T:
            seen = jnp.cumsum(shards.split(mask), axis=1, dtype=jnp.int32)
            wanted = 1 + jnp.arange(-(-shards.length // size) * size, dtype=jnp.int32)
            places = jax.vmap(lambda row: jnp.searchsorted(row, wanted))(seen)

            def piece(own: Array) -> T:
                taken, old = tree_map(partial(shards.take, own), (inputs, results))
                everywhere = jnp.ones((own.size, 1), bool)
                return lax.cond(
                    own.min() < shards.length,
                    lambda: self.select(everywhere, solve(taken), old),
                    lambda: old,
                )

            def put(old: Array, new: Array) -> Array:
                new = new.reshape(len(new), shards.count, size, *new.shape[3:]).swapaxes(0, 1)
                new = new.reshape(-1, 1, *new.shape[3:])
                return shards.join(shards.put(places, shards.split(old), new))

            found = lax.map(piece, places.reshape(shards.count, -1, size).swapaxes(0, 1))
            return tree_map(put, results, found)

        def all_at_once() -> T:
            return self.select(mask, solve(inputs), results)

        return lax.cond(needed, piece_by_piece if size > 1 else all_at_once, lambda: results)

    def in_blocks(
        self, function: Callable[..., T], arrays: tuple[Any, ...], axis: int, size: int
    ) -> T:
        length = arrays[0].shape[axis]
        if length <= max(size, 1):
            return function(*arrays)
        count = -(-length // max(size, 1))
        size = -(-length // count)

        def joined(stack: Array) -> Array:  # the last block overlaps its neighbour
            stack = jnp.moveaxis(stack, axis, 1)
            parts = stack[:-1].reshape(-1, *stack.shape[2:]), stack[-1, count * size - length :]
            return jnp.moveaxis(jnp.concatenate(parts), 0, axis)

        starts = jnp.minimum(jnp.arange(count) * size, length - size)
        return tree_map(joined, lax.map(_of_block(function, arrays, axis, size), starts))

    def reduce_blocks(
        self, function: Callable[..., T], combine: Callable[[T, T], T], arrays: tuple[Any, ...],
        size: int,
    ) -> T:  # fmt: skip
        length = arrays[0].shape[-2]
        first, block = (length - 1) % size + 1, partial(_of_block, function, arrays, -2)
        total = block(first)(0)
        if first == length:
            return total
        starts = jnp.arange(first, length, size)
        return lax.scan(lambda so_far, i: (combine(so_far, block(size)(i)), None), total, starts)[0]

    def add_spans(
        self, function: Callable[[Any], T], blocks: list[slice], breadth: int, large: bool
    ) -> T:
        length = blocks[-1].stop or 0
        size = -(-max(CACHED // breadth, 1) // SHORTEST_SPAN) * SHORTEST_SPAN
        alone = self.traits().kind == "cpu" and jax.device_count() == 1
        if not alone or length < FEWEST_SPANS * size:
            return super().add_spans(function, blocks, breadth, large)
        # The odd rows come first, so that what the blocks share is worked out before the loop.
        first = (length - 1) % size + 1
        odd, starts = function(slice(first)), jnp.arange(first, length, size)
        stacks = lax.map(jax.checkpoint(lambda start: function(jax.ds(start, size))), starts)
        return tree_map(lambda one, many: one + self.add_up(jnp.moveaxis(many, 0, -3)), odd, stacks)

    def add_terms(
        self, term: Callable[[Any], Array], total: Array, counts: Array, most: int, *, smooth: bool
    ) -> Array:
        count = counts.max()
        if not smooth:
            return lax.fori_loop(0, count, lambda turn, total: total + term(turn), total)

        @jax.checkpoint
        def add(turn: Array, total: Array) -> Array:
            return lax.cond(turn < count, lambda: total + term(turn), lambda: total)

        return lax.fori_loop(0, most, add, total)


def _of_block(
    function: Callable[..., T], arrays: tuple[Any, ...], axis: int, size: int
) -> Callable[[Array], T]:
    """A function of where a block starts. A backward pass recomputes it, and so keeps no block."""

    def cut(start: Array, array: Array) -> Array:
        return lax.dynamic_slice_in_dim(array, start, size, array.ndim + axis)

    return jax.checkpoint(lambda start: function(*tree_map(partial(cut, start), arrays)))
