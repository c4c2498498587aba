"""Calling a function on each block of a batch, and reading its results as Dask arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array

from lsq_xp import _checks
from lsq_xp._inputs import Arguments
from lsq_xp._problem import leaves, tree_map


class Operand(NamedTuple):
    """An array, and a letter for each of its last axes. Those before them are batch axes."""

    array: da.Array
    core: str

    @property
    def batch(self) -> tuple[int, ...]:
        return self.array.shape[: self.array.ndim - len(self.core)]


def lazy(name: str, value: Any) -> da.Array:
    if not isinstance(value, da.Array):
        read = Arguments(**{name: value})
        array = read.arrays[name]
        array = np.ma.array(array, mask=read.masks[name]) if read.masks else array
        return da.from_array(array, chunks=-1, asarray=False)
    if np.isnan(value.shape).any():
        raise ValueError(
            f"{name} has chunks of unknown size. Call its compute_chunk_sizes() first."
        )
    return value


def sample(array: da.Array, shape: tuple[int, ...]) -> Any:
    """Ones, in the library and dtype of the chunks."""
    return np.ones_like(meta_from_array(array), shape=shape)


def _by_name(function: Callable[..., Any], names: tuple[str, ...], *blocks: Any) -> Any:
    return _checks.quietly(function, **dict(zip(names, blocks, strict=True)))


def each_block(
    function: Callable[..., Any], operands: dict[str, Operand], kept: str = ""
) -> da.Array:
    """An array whose blocks are whatever `function` returns, given the operands' blocks by name.

    Its axes are the batch axes and then those in `kept`. Every other axis is made one chunk.
    """
    batch = _checks.broadcast(**{name: own.batch for name, own in operands.items()})
    axes, pairs = [f"b{i}" for i in range(len(batch))], []
    for array, core in operands.values():
        whole = {i - len(core): -1 for i, letter in enumerate(core) if letter not in kept}
        own = axes[len(axes) - array.ndim + len(core) :]
        pairs += [array.rechunk(whole) if whole else array, (*own, *core)]
    return da.blockwise(
        partial(_by_name, function, tuple(operands)), (*axes, *kept), *pairs, concatenate=True,
        meta=np.empty((0,) * (len(axes) + len(kept)), object), token="lsq",
    )  # fmt: skip


def _leaf(index: int, result: Any, block_info: Any) -> Any:
    return np.broadcast_to(leaves(result)[index], block_info[None]["chunk-shape"])


def as_arrays(results: da.Array, example: Any) -> Any:
    """Blocks that are results, as one result of Dask arrays. `example` is one on a tiny batch."""
    axes, counter = results.ndim, iter(range(len(leaves(example))))

    def gathered(leaf: Any) -> da.Array:
        index = next(counter)
        own = tuple(leaf.shape[axes:])
        return da.map_blocks(
            partial(_leaf, index), results, chunks=(*results.chunks, *((n,) for n in own)),
            new_axis=list(range(axes, axes + len(own))) or None,
            meta=np.empty_like(leaf, shape=(0,) * leaf.ndim), dtype=leaf.dtype,
        )  # fmt: skip

    return tree_map(gathered, example)


def tiny(operands: dict[str, Operand], **lengths: int) -> dict[str, Any]:
    """Stand-ins with one problem, and these lengths for the lettered axes, to try a call on."""

    def shape(own: Operand) -> tuple[int, ...]:
        core = own.array.shape[len(own.batch) :]
        cut = (min(n, lengths.get(letter, n)) for letter, n in zip(own.core, core, strict=True))
        return (*(1 for _ in own.batch), *cut)

    return {name: sample(own.array, shape(own)) for name, own in operands.items()}
