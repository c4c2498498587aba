"""Which batches the kernels can take. This module does not load Numba."""

from lsq_xp._cost.sizes import Sizes
from lsq_xp._problem import Method

# Elements of one problem that the batch kernel holds at once: up to 16 MB for a group.
LARGEST_PANEL = 2**18
# Its sums have two levels, which keeps their rounding within the contract up to this length.
LONGEST = 2**14
# Past this order the Gram matrices of a group outgrow the cache.
LARGEST_ORDER = 256
# The sweep keeps the product of every target with every other, in each lane.
MOST_SWEPT_TARGETS = 32
# Each lane of the sweep ends with a Gram matrix of its own, which its rows must dwarf.
SWEPT_ASPECT = 32


def batch_takes(sizes: Sizes, method: Method) -> bool:
    """A batch of small problems, one in each lane."""
    order, length = sizes.sides(method)
    return (
        not sizes.is_complex
        and (sizes.rows >= sizes.columns or (method == "dual" and not sizes.stats))
        and sizes.rows * (sizes.columns + sizes.targets) <= LARGEST_PANEL
        and order <= LARGEST_ORDER
        and length <= LONGEST
    )


def sweep_takes(sizes: Sizes, method: Method) -> bool:
    """Very tall problems, a stretch of rows in each lane."""
    return (
        not sizes.is_complex
        and method == "primal"
        and sizes.columns <= LARGEST_ORDER
        and sizes.rows >= SWEPT_ASPECT * sizes.columns
        and sizes.targets <= MOST_SWEPT_TARGETS
    )
