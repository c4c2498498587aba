"""`summarize`: chunks of rows as small summaries that add, and that solve as all the rows would."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lsq_xp import _checks
from lsq_xp._backends.base import Backend
from lsq_xp._batch import Batch, one_by_one
from lsq_xp._call import Call, read_alpha
from lsq_xp._core import linear_fields
from lsq_xp._inputs import Arguments
from lsq_xp._layout import with_axes
from lsq_xp._lazy import takes_dask
from lsq_xp._problem import Array, Options, Problem, tree_map
from lsq_xp._results import STATIC, LinearFit, Result
from lsq_xp._solver import reduction, summarised
from lsq_xp._solver.householder import reduce_rows
from lsq_xp._solver.reduction import Reduced


@dataclass(frozen=True, repr=False, eq=False)
class Summary(Result):
    """Some rows of a batch of problems, in a size that does not depend on their number.

    Summaries add with `+` or `sum`, in any order. Their batch axes broadcast.
    """

    # The fields of `Reduced`, and the usable rows, all rows and additions in a row. After the batch
    # axes each has an axis of targets, of length one where they share it, and then a matrix.
    _arrays: tuple[Array, ...] = field(repr=False)
    _bits: int = field(metadata=STATIC, repr=False)
    _many_targets: bool = field(metadata=STATIC, repr=False)

    def _size(self) -> str:
        a, b = self._arrays[:2]
        return f"{a.shape[-1] - 1} columns" + f" and {b.shape[-3]} targets" * self._many_targets

    def __repr__(self) -> str:
        batch = tuple(self._arrays[1].shape[:-3])
        return f"<Summary of {self._size()}{f', batch {batch}' * bool(batch)}>"

    def _read(self, *others: "Summary", **more: Any) -> tuple[Arguments, Options, list[Any]]:
        """The arrays of each summary in one library."""
        every = self, *others
        named = {f"summary {i + 1}": own._arrays[1] for i, own in enumerate(every)}
        arguments = Arguments(**named, **more)
        backend, (dtype, _) = arguments.backend, arguments.precision(*named)
        bits = min(max(own._bits for own in every), backend.widest_bits())

        def adopt(array: Array) -> Array:
            if not isinstance(array, np.ndarray) or backend.xp is np:
                return array
            with backend.context():
                exact = array.dtype.kind == "i"
                return backend.indices(array) if exact else backend.to_device(array, dtype)

        options = Options(backend.floating(bits, backend.is_complex(dtype)), bits, "primal")
        return arguments, options, [tree_map(adopt, own._arrays) for own in every]

    def __add__(self, other: "Summary") -> "Summary":
        if not isinstance(other, Summary):
            return NotImplemented
        if self._size() != other._size():
            raise ValueError(f"summaries of {self._size()} and of {other._size()} cannot be added")
        _checks.broadcast(first=self._arrays[1].shape[:-3], second=other._arrays[1].shape[:-3])
        arguments, options, arrays = self._read(other)
        total = arguments.backend.run(_add, (options,), (3, 3), *arrays)
        return Summary(total, options.bits, self._many_targets)

    def __radd__(self, other: int) -> "Summary":
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def solve(
        self, *, alpha: Any = 0.0, intercept: bool = False, rcond: float | None = None,
        stats: bool = False,
    ) -> LinearFit:  # fmt: skip
        """The fit that `lstsq` would give for all the rows, with the same options."""
        arguments, options, (arrays,) = self._read(alpha=read_alpha(alpha))
        backend, alpha = arguments.backend, arguments.arrays["alpha"]
        if alpha is not None:
            _checks.broadcast(summary=tuple(arrays[1].shape[:-3]), alpha=tuple(alpha.shape))
            alpha = arguments.convert("alpha", backend.floating(options.bits))
            _checks.not_negative(backend, "alpha", alpha, finite=True)
        options = options._replace(
            intercept=_checks.flag("intercept", intercept),
            rcond=_checks.read_rcond(rcond),
            stats=_checks.flag("stats", stats),
        )
        fit = backend.run(_solve, (options, self._many_targets), (3, 0), arrays, alpha)
        _checks.warn(_checks.count_failures(backend, fit.status), math.prod(fit.status.shape))
        return fit


@takes_dask("summarize")
def summarize(X: Any, y: Any, *, weights: Any = None, nan_policy: str = "propagate") -> Summary:
    """Reduce a chunk of rows, of any number, to a `Summary`.

    Parameters
    ----------
    X, y, weights, nan_policy
        As in `lstsq`. A memory-mapped array is read a block at a time.

    Returns
    -------
    Summary

    Examples
    --------
    >>> import lsq_xp as lsq
    >>> total = lsq.summarize([[0], [1]], [1, 3]) + lsq.summarize([[2]], [5])
    >>> fit = total.solve(intercept=True)
    >>> fit.coef.round(12), fit.intercept.round(12)
    (array([2.]), np.float64(1.0))
    """
    call = Call(X, y, weights=weights, nan_policy=nan_policy)
    if not call.columns:
        raise ValueError("X must have a column or more, and has none")
    backend, arrays = call.backend, call.arrays()
    _checks.not_negative(backend, "weights", arrays[2], finite=False)
    # Shapes follow what may differ among targets, never the values, so a scan can carry them.
    found = backend.run(_summarize, (call.options, call.many, call.may_split()), call.core, *arrays)
    if nan_policy == "raise":
        with backend.context():
            a, b = (backend.xp.all(backend.xp.isfinite(own), axis=(-2, -1)) for own in found[:2])
            spoilt = int(backend.xp.count_nonzero(~(a & b)))
        if spoilt:
            call.raise_for_nan(spoilt, dict(zip(("X", "y", "weights"), arrays, strict=False)))
    return Summary(found, call.options.bits, call.many)


def _constant(backend: Backend, function: Any, *arrays: Any) -> Any:
    """A reduction keeps too little for a derivative, so it refuses one."""

    def refuse(*_: Any) -> Any:
        raise TypeError(
            "summarize cannot be differentiated. Use lstsq, or stop the gradient of its inputs."
        )

    return backend.with_derivative(function(*tree_map(backend.constant, arrays)), refuse, *arrays)


def _summarize(
    backend: Backend, options: Options, many: bool, split: bool, X: Array, *arrays: Array
) -> tuple[Array, ...]:
    xp, batch = backend.xp, Batch.of(backend, options, many, split, X, *arrays)
    problem, bits = batch.problem, backend.careful_bits(options.bits)

    def reduce(piece: Problem) -> tuple[Array, ...]:
        reduced, count = reduction.reduce_block(backend, options, piece, bits)
        count = backend.cast(count, backend.arange(0).dtype)
        return tree_map(
            lambda a: xp.broadcast_to(a, (piece.X.shape[0], 1, *a.shape[2:])), (*reduced, count)
        )

    def in_pieces(problem: Problem) -> tuple[Array, ...]:
        size = backend.piece // (problem.X.shape[-2] * (problem.X.shape[-1] + problem.y.shape[-1]))
        return backend.in_pieces(lambda own: one_by_one(backend, reduce, own), problem, size)

    def spread(array: Array, per_target: bool) -> Array:
        array = batch.unfold(array, per_target=per_target)
        if many and split:
            return array
        return array.mT[..., None] if per_target else array[..., None, :, :]

    found = _constant(backend, in_pieces, problem)
    *reduced, count = map(spread, found, (False, True, False, True, False))
    return *reduced, count, xp.full_like(count, X.shape[-2]), xp.zeros_like(count)


def _batch(backend: Backend, many: bool, a: Array, b: Array, *extras: Array | None) -> Batch:
    axes = max(array.ndim for array in (a, b, *extras) if array is not None)
    a, b, *rest = tree_map(lambda array: with_axes(array, axes), (a, b, *extras))
    return Batch(backend, Problem(a, b), *rest, many=many, split=True, separate=False)


def _add(backend: Backend, options: Options, first: Any, second: Any) -> tuple[Array, ...]:
    xp = backend.xp
    dtype = backend.floating(backend.careful_bits(options.bits), backend.is_complex(options.dtype))
    pair = (Reduced(*(backend.cast(a, dtype) for a in own[:4])) for own in (first, second))
    both = reduction.stacked(backend, *pair)
    batch = _batch(backend, True, both.a, both.b)
    a, b = reduce_rows(backend, *batch.problem[:2], rest=True)
    return (
        batch.unfold(a, per_target=False), batch.unfold(b), *both[2:], first[4] + second[4],
        first[5] + second[5], xp.maximum(first[6], second[6]) + 1,
    )  # fmt: skip


def _solve(
    backend: Backend, options: Options, many: bool, arrays: Any, alpha: Array | None
) -> LinearFit:
    xp, (a, b, x_shift, y_shift, *counts) = backend.xp, arrays
    alpha = None if alpha is None else alpha[..., None, None, None]
    y_shift = xp.broadcast_to(y_shift, (*b.shape[:-2], 1, 1))
    every: tuple[Array, ...] = a, b, y_shift, alpha, x_shift, *counts
    if not many:
        every = tree_map(lambda array: array[..., 0, :, :], every)
    a, b, y_shift, *extras = every
    batch = _batch(backend, many, a, b, *extras)
    y_shift = _batch(backend, many, a, y_shift, *extras).problem.y
    alpha, x_shift, *counts = batch.extras
    reduced = Reduced(batch.problem.X, batch.problem.y, x_shift, y_shift)
    solution = summarised.solve(backend, options, reduced, alpha, *counts)
    return LinearFit(*linear_fields(batch, options, solution, a.shape[-1] - 1))
