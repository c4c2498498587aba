"""When a fused kernel pays. This module does not load Numba.

The choice depends on shapes alone, never on what is already loaded, so a call always gives the same
bits.
"""

import math

from lsq_xp import _plan
from lsq_xp._problem import Options, Problem, batch_shape

# Past these orders the Gram matrices of a group outgrow the cache, and BLAS is faster. Its
# factorisations are slow enough to keep the batch kernel ahead for longer.
LARGEST_ORDER = 256
LARGEST_SWEPT_GRAM = 144
# Elements of one problem that the batch kernel holds at once: up to 16 MB for a group.
LARGEST_PANEL = 2**18
# Its sums have two levels, which keeps their rounding within the contract up to this length.
LONGEST = 2**14
# Smaller jobs take about a millisecond without a kernel, and are spared loading Numba.
FEWEST_PROBLEMS = 256
FEWEST_ELEMENTS = 2**18
SHORTEST_SWEEP = 2**10
# Half a group of lanes. Fewer problems than this are better split by rows.
FEWEST_LANES = 4
# The kernels redo the Gram matrix for each penalty of a path, which only small designs can afford.
LARGEST_PATH = 2**10
# They also take targets one at a time, where BLAS takes them as a matrix.
MOST_TARGETS = 32


def _suits(options: Options, problem: Problem) -> bool:
    rows, columns = problem.X.shape[-2:]
    return (
        options.method == _plan.natural_method(rows, columns)
        and options.dtype.kind == "f"
        and not options.orthogonal
        and problem.y.shape[-1] <= MOST_TARGETS
        and (rows * columns <= LARGEST_PATH or not _plan.is_ridge_path(options, problem))
    )


def batch_kernel_pays(options: Options, problem: Problem) -> bool:
    """For a batch of small problems, one in each lane."""
    rows, columns = problem.X.shape[-2:]
    batch, elements = batch_shape(problem), rows * (columns + problem.y.shape[-1])
    count = math.prod(batch)
    return (
        (count >= FEWEST_PROBLEMS or count * elements >= FEWEST_ELEMENTS)
        and (problem.tall or not options.measure)  # an M x M covariance dwarfs a wide solve
        and max(batch) >= FEWEST_LANES
        and elements <= LARGEST_PANEL
        and min(rows, columns) <= LARGEST_ORDER
        and max(rows, columns) <= LONGEST
        and _suits(options, problem)
    )


def sweep_kernel_pays(options: Options, problem: Problem) -> bool:
    """For very tall narrow problems, a stretch of rows in each lane."""
    order, length = sorted(problem.X.shape[-2:])
    elements = math.prod(batch_shape(problem)) * length * (order + problem.y.shape[-1])
    return (
        problem.tall
        and order <= LARGEST_SWEPT_GRAM
        and length >= max(SHORTEST_SWEEP, 32 * order)
        and elements >= FEWEST_ELEMENTS
        and _suits(options, problem)
    )
