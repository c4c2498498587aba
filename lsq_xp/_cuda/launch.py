"""Launching the kernel on a `Problem` of CuPy arrays, on the current device and stream."""

from functools import cache
from typing import Any

import cupy
import numpy as np

from lsq_xp._cuda.source import THREADS, Arrangement, source
from lsq_xp._problem import Array, Options, Problem, Solution, batch_shape
from lsq_xp._solver.limits import gram_cutoff, gram_limits

# The limit of a launch grid. The kernel's blocks loop over whatever lies beyond it.
MOST_BLOCKS = 2**31 - 1
NULL = np.uint64(0)


@cache
def _kernel(bits: int, columns: int) -> Any:
    return cupy.RawKernel(source(bits, columns), "solve")


def _operand(array: Array | None, *axes: int) -> list[Any]:
    """An array and its strides in elements, which a raw kernel is not otherwise told."""
    if array is None:
        return [NULL, *(np.int64(0) for _ in axes)]
    strides = (array.strides[axis] // array.itemsize * (array.shape[axis] > 1) for axis in axes)
    return [array, *map(np.int64, strides)]


def solve(options: Options, problem: Problem, arrangement: Arrangement) -> Solution:
    """The Gram rung. The inputs must have the dtype of the results."""
    (rows, columns), targets = problem.X.shape[-2:], problem.y.shape[-1]
    batch, dtype = batch_shape(problem), np.dtype(options.dtype)
    solution = Solution(
        coef=cupy.empty((*batch, columns, targets), dtype),
        intercept=cupy.empty((*batch, 1, targets), dtype),
        rank=cupy.empty((*batch, 1, targets), np.int32),
        status=cupy.empty((*batch, 1, targets), np.int32),
        factor=cupy.empty((*batch, columns, columns), dtype) if options.factor else None,
        known=cupy.ones((*batch, columns + 1, 1), bool) if options.stats else None,
    )
    cutoff = gram_cutoff(options)
    limits = gram_limits(options.bits, options.bits, cutoff, inverse=options.stats)
    count = batch[0] * batch[1]
    arguments = (
        *_operand(problem.X, 0, 2, 3),
        *_operand(problem.y, 0, 1, 2, 3),
        *_operand(problem.weights, 0, 1, 2),
        *_operand(problem.alpha, 0, 1),
        *(NULL if array is None else array for array in solution[:5]),
        *map(np.int64, (count, batch[1])),
        *map(np.int32, (rows, targets, *arrangement[:3], options.intercept, options.omit)),
        *map(dtype.type, limits),
    )
    blocks = min(-(-count * arrangement.team // THREADS), MOST_BLOCKS)
    _kernel(options.bits, columns)(
        (blocks,), (THREADS,), arguments, shared_mem=arrangement.shared_bytes
    )
    return solution
