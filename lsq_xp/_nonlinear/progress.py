"""A progress bar for any library: the batch is run in parts along its longest axis."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from lsq_xp._backends.base import Backend
from lsq_xp._problem import leaves, spans, tree_map

T = TypeVar("T")

# The most parts, and the fewest values in one, below which a part would be mostly overhead.
PARTS, SMALLEST = 50, 2**19


def run_in_parts(
    backend: Backend, function: Callable[..., T], static: tuple[Any, ...], core: tuple[int, ...],
    *arrays: Any,
) -> T:  # fmt: skip
    """`backend.run`, for arrays of which the second is y, and results with all the batch axes."""
    from tqdm.auto import tqdm

    given = [(a, n) for a, n in zip(arrays, core, strict=True) if a is not None]
    batch = np.broadcast_shapes(*(a.shape[: a.ndim - n] for a, n in given))
    concrete = all(isinstance(a, np.ndarray) or backend.concrete(a) for a in leaves(arrays))
    if not (concrete and batch and min(batch)):
        return backend.run(function, static, core, *arrays)
    axis, total = int(np.argmax(batch)), int(np.prod(batch))
    each = total // batch[axis]

    def cut(span: slice, array: Any, own: int) -> Any:
        back = len(batch) - axis + own
        if array is None or array.ndim < back or array.shape[-back] == 1:
            return array
        return array[(..., span, *(slice(None),) * (back - 1))]

    size = max(-(-batch[axis] // PARTS), SMALLEST // max(each * arrays[1].shape[-1], 1))
    parts = []
    with tqdm(total=total, unit="fit") as bar:
        for span in spans(batch[axis], size):
            own = (cut(span, array, n) for array, n in zip(arrays, core, strict=True))
            parts.append(backend.run(function, static, core, *own))
            if backend.compiles:
                backend.wait(leaves(parts[-1])[0])
            bar.update((span.stop - span.start) * each)
    with backend.context():
        return tree_map(lambda *own: backend.xp.concat(own, axis=axis), *parts)
