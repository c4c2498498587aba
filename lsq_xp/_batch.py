"""A call's arrays, of any batch shape, as one `Problem`, and the way back for its results."""

import math
from collections.abc import Callable
from typing import Any, Self, TypeVar

from lsq_xp._backends.base import Backend
from lsq_xp._layout import Layout, with_axes
from lsq_xp._problem import Array, Options, Problem, Statistics, batch_shape, tree_map
from lsq_xp._results import Stats

T = TypeVar("T")


def arrange(
    many: bool, split: bool, X: Array, y: Array, weights: Array | None, alpha: Array | None,
    present: Array | None, *extras: Array | None,
) -> tuple[Any, ...]:  # fmt: skip
    """Give all the arrays the same batch axes, followed by the two of a matrix.

    It returns the problem, `present` and the `extras`, which come as matrices.
    """
    if not many:
        y, present = tree_map(lambda a: a[..., None], (y, present))
    weights = None if weights is None else weights[..., None]
    alpha = None if alpha is None else alpha[..., None, None]
    if split and many:  # each target becomes a problem of its own
        X, weights, alpha, extras = tree_map(
            lambda a: a[..., None, :, :], (X, weights, alpha, extras)
        )
        y, present = tree_map(lambda a: a.mT[..., None], (y, present))
    axes = max(array.ndim for array in (X, y, weights, alpha, *extras) if array is not None)
    return tree_map(lambda a: with_axes(a, axes), (Problem(X, y, weights, alpha), present, *extras))


def only_where(backend: Backend, present: Array, weights: Array | None) -> Array:
    """The weights, made zero where `present` is. A negative one stays, so that it is noticed."""
    if weights is None:
        return present
    return backend.xp.where((present != 0) | (weights < 0), weights, 0)


class Batch:
    """An empty axis is given one entry of zeros, which the results lose again.

    `many` says that y has an axis of targets, and `split` that this became the last batch axis.
    `separate` keeps problems that differ only in y from becoming targets of one.
    """

    def __init__(
        self, backend: Backend, problem: Problem, *extras: Array | None, many: bool, split: bool,
        separate: bool,
    ) -> None:  # fmt: skip
        self.backend, self.many, self.split = backend, many, split
        shapes = [tuple(array.shape) for array in (*problem, *extras) if array is not None]
        self._cut = None
        if any(0 in shape for shape in shapes):
            lengths = list(zip(*shapes, strict=True))[:-2]
            self._cut = (
                *(slice(0 if 0 in own else None) for own in lengths),
                slice(None),
                slice(problem.y.shape[-1]),
            )
            problem, extras = self._padded(problem), tree_map(self._filled, extras)
        self.layout = Layout(backend.xp, (*problem, *extras), separate=separate)
        self.problem, self.extras = tree_map(self.layout.fold, (problem, extras))
        self.shape = batch_shape((*self.problem, *self.extras))

    @classmethod
    def of(
        cls, backend: Backend, options: Options, many: bool, split: bool, X: Array, y: Array,
        weights: Array | None, alpha: Array | None, present: Array | None, *extras: Array | None,
    ) -> Self:  # fmt: skip
        """From the arrays of a `Call`. `present` is false where y is masked."""
        real_dtype = backend.floating(options.bits)
        X, y = backend.asarray(X, options.dtype), backend.asarray(y, options.dtype)
        weights, alpha = tree_map(lambda a: backend.asarray(a, real_dtype), (weights, alpha))
        problem, present, *rest = arrange(many, split, X, y, weights, alpha, present, *extras)
        if present is not None:
            problem = problem._replace(weights=only_where(backend, present, problem.weights))
        return cls(backend, problem, *rest, many=many, split=split, separate=split)

    def _filled(self, array: Array) -> Array:
        if 0 not in array.shape:
            return array
        return self.backend.full(tuple(n or 1 for n in array.shape), 0, array.dtype)

    def _padded(self, problem: Problem) -> Problem:
        backend, padded = self.backend, tree_map(self._filled, problem)
        ones, dtype = (1,) * problem.X.ndim, backend.floating(backend.default_bits())
        if 0 in problem.X.shape[:-1] or 0 in problem.y.shape:
            absent = backend.full((*ones[2:], padded.X.shape[-2], 1), 0.0, dtype)
            own = padded.weights
            padded = padded._replace(weights=absent if own is None else backend.xp.zeros_like(own))
        if not problem.X.shape[-1]:  # a penalty holds the column of zeros at zero
            alpha = backend.full(ones, 1.0, dtype) if padded.alpha is None else padded.alpha + 1
            padded = padded._replace(alpha=alpha)
        return padded

    def unfold(self, array: Array, *, per_target: bool = True) -> Array:
        """A result with the batch axes of the arranged problem."""
        targets = self.problem.y.shape[-1] if per_target else array.shape[-1]
        if tuple(array.shape) != (shape := (*self.shape, array.shape[-2], targets)):
            array = self.backend.xp.broadcast_to(array, shape)
        array = self.layout.unfold(array, per_target=per_target)
        if self._cut is None:
            return array
        return array[self._cut if per_target else (*self._cut[:-1], slice(None))]

    def vectors(self, array: Array) -> Array:
        """A result of shape (P, Q, n, K) as (..., n), or (..., n, K) for many targets."""
        array = self.unfold(array)
        return array[..., 0] if not self.many else array[..., 0].mT if self.split else array

    def scalars(self, array: Array) -> Array:
        """The same without the axis n, whose length is one."""
        array = self.unfold(array)
        return array[..., 0, :] if self.many and not self.split else array[..., 0, 0]

    def first(self, array: Array, count: int) -> Array:
        """`vectors`, with the first `count` entries of each."""
        return self.vectors(array if count == array.shape[-2] else array[..., :count, :])

    def stats(self, found: Statistics | None, columns: int) -> Stats | None:
        if found is None:
            return None
        stderr, axis = self.first(found.stderr, columns), -1 - self.many
        shape = (*stderr.shape[:axis], columns, *stderr.shape[axis:])
        cov = self.backend.xp.reshape(self.first(found.cov, columns**2), shape)
        *scalars, intercept_stderr = tree_map(self.scalars, (*found[:4], found.intercept_stderr))
        return Stats(*scalars, cov, stderr, intercept_stderr)  # type: ignore[call-arg]


def one_by_one(backend: Backend, solve: Callable[[Any], T], inputs: Any) -> T:
    """Solve with all the problems along P, and a copy of the first array for each."""
    xp, batch = backend.xp, batch_shape(inputs)

    def flat(array: Array) -> Array:
        if tuple(array.shape[:2]) == (1, 1) and array is not inputs[0]:
            return array
        whole = xp.broadcast_to(array, (*batch, *array.shape[2:]))
        return xp.reshape(whole, (math.prod(batch), 1, *array.shape[2:]))

    def back(array: Array) -> Array:
        return xp.reshape(array, (*batch, *array.shape[2:]))

    return tree_map(back, solve(tree_map(flat, inputs)))
