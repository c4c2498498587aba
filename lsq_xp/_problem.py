"""The one form in which problems and their solutions travel behind the public functions.

Every array has four axes. The first batch axis, P, runs over designs. The second, Q, runs over
problems that share a design but not its weights or penalty. An input has length 1 on a batch axis
that it does not vary along.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")
Array: TypeAlias = Any
Method: TypeAlias = Literal["primal", "dual"]


class Problem(NamedTuple):
    X: Array  # (P, 1, N, M)
    y: Array  # (P, Q, N, K)
    weights: Array | None = None  # (P, Q, N, 1)
    alpha: Array | None = None  # (P, Q, 1, 1)

    @property
    def tall(self) -> bool:
        """Whether the columns, and not the rows, are what is scaled and tested for rank."""
        return bool(self.X.shape[-2] >= self.X.shape[-1])


class Embedded:
    """A design of shape (1, 1, N, M) that is a function of each row of some arrays.

    The ladder reads a long design by `X[..., rows, :]`, which makes those rows. The first `room`
    elements that are made are kept for the next pass.
    """

    def __init__(self, embed: Callable[..., Array], *sources: Array | None, room: int = 0) -> None:
        self.embed, self.sources, self.room = embed, sources, room
        self._kept: dict[tuple[Any, ...], Array] = {}
        first = self[..., :1, :]
        self.shape = (1, 1, sources[0].shape[-2], first.shape[-1])  # type: ignore[union-attr]
        self.dtype = first.dtype

    def __getitem__(self, key: tuple[Any, slice, slice]) -> Array:
        rows = key[1].start, key[1].stop
        if (block := self._kept.get(rows)) is None:
            block = self.embed(*tree_map(lambda source: source[key], self.sources))
            if (size := math.prod(block.shape)) <= self.room:
                self._kept[rows], self.room = block, self.room - size
        return block


class Options(NamedTuple):
    """All that is known without looking at values. It is hashable."""

    dtype: Any  # of the results
    bits: int  # of its real part
    method: Method
    intercept: bool = False
    omit: bool = False  # rows that hold NaN are absent
    rcond: float | None = None
    gram_rcond: float = 0.0  # a problem that may be deficient at this cut-off goes on to QR
    stats: bool = False
    factor: bool = False  # fill `Solution.factor`
    measure: bool = False  # turn that into `Solution.stats`, piece by piece
    route: str | None = None  # through the first rung, if the cost model is not to choose it


class Statistics(NamedTuple):
    """The fields of `Stats`."""

    rss: Array  # (P, Q, 1, K), as are the next three
    dof: Array
    sigma: Array
    r2: Array
    cov: Array  # (P, Q, M * M, K)
    stderr: Array  # (P, Q, M, K)
    intercept_stderr: Array | None  # (P, Q, 1, K)


class Solution(NamedTuple):
    coef: Array  # (P, Q, M, K)
    intercept: Array  # (P, Q, 1, K)
    rank: Array  # (P, Q, 1, K)
    status: Array  # (P, Q, 1, K)
    # F, with F @ F.mH the pseudo-inverse of the smaller Gram matrix, penalty included. For a wide
    # problem with an intercept its columns are orthogonal to the roots of the weights.
    factor: Array | None = None  # (P, Q, n, n)
    # Which coefficients of a tall problem the data determine, the intercept last.
    known: Array | None = None  # (P, Q, M + 1, 1)
    stats: Statistics | None = None


def natural_method(rows: int, columns: int) -> Method:
    """The form with the smaller Gram matrix."""
    return "primal" if rows >= columns else "dual"


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` to the arrays of nested tuples or results of one structure. `None` stays."""
    if tree is None:
        return None
    if isinstance(tree, tuple):
        items = [tree_map(function, *group) for group in zip(tree, *others, strict=True)]
        return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
    if "__dataclass_fields__" not in vars(type(tree)):
        return function(tree, *others)
    names = [field.name for field in dataclasses.fields(tree) if not field.metadata]
    found = tree_map(function, *(tuple(getattr(t, n) for n in names) for t in (tree, *others)))
    return dataclasses.replace(tree, **dict(zip(names, found, strict=True)))


def leaves(tree: Any) -> tuple[Array, ...]:
    found: list[Array] = []
    tree_map(found.append, tree)
    return tuple(found)


def batch_shape(arrays: tuple[Any, ...]) -> tuple[int, int]:
    """The lengths P and Q that these arrays broadcast to."""
    shapes = [array.shape for array in leaves(arrays)]
    return max(shape[0] for shape in shapes), max(shape[1] for shape in shapes)


def spans(length: int, most: int) -> list[slice]:
    """Cut an axis into nearly equal slices of at most `most`, or of one if that is less."""
    count = -(-length // max(most, 1))
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]


def pairwise(combine: Callable[[T, T], T], items: Iterable[T]) -> T:
    """Reduce a stream as a balanced tree, so error and memory grow as the log of its length."""
    stack: list[T] = []
    for count, item in enumerate(items, 1):
        while count % 2 == 0:
            item, count = combine(stack.pop(), item), count // 2
        stack.append(item)
    while len(stack) > 1:
        last = stack.pop()
        stack.append(combine(stack.pop(), last))
    return stack[0]
