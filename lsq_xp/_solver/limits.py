"""The thresholds of the ladder, shared by the portable solver and the fused kernels.

The two tests at the end use operators only, so the same code runs on Python floats, on arrays and
on the kernels' vectors.
"""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from lsq_xp._problem import Options

# Singular values of the scaled design below this many eps of the largest count as zero. Exactly
# dependent columns measure up to about 3, and past 30 the contract allows an error of 100%.
RANK_CUTOFF = 16

# Rounding can move a Gram entry or a mean by some 50 eps when the data repeat, because the errors
# then share a sign. An eigenvalue, or a centred column, must stand clear of that to be believed.
SUM_NOISE = 128

# One more refinement would shrink the last step by up to 50 * eps * k**2. Stopping when
# k * |step| <= |coef| / 4 therefore leaves under half of the contract's 30 * eps * k.
STEP_RATIO = 1 / 4

# Each refinement gains a factor of 2.5 at the very least, and usually thousands. A problem that
# needs more than this many solves is cheaper by QR.
MAX_SOLVES = 5

# Centring a wide problem by its mean adds the mean's rounding error to every row. A row whose
# square is this much smaller than the mean's needs a smaller shift.
SMALL_ROW = 16.0

# Means taken out of a shared design's products, and not out of its data, cancel. Their squares may
# be this many times what is left, which costs about one bit.
LARGEST_SHIFT = 4.0


class Limits(NamedTuple):
    """Thresholds for one pair of working and result precisions. They apply to squares."""

    condition: float  # the largest condition number of a Gram matrix worth refining with
    raw_condition: float  # the same before centring: above it the rank is in doubt
    step: float
    smallest: float  # sums of squares outside this range may have lost digits
    largest: float
    ceiling: float  # the largest result, not squared


def rank_cutoff(bits: int, rcond: float | None) -> float:
    """The relative size below which a singular value counts as zero, for data of `bits` bits."""
    return RANK_CUTOFF * epsilon(bits) if rcond is None else rcond


def gram_cutoff(options: Options) -> float:
    """The cut-off at which the Gram rung must prove full rank."""
    return max(rank_cutoff(options.bits, options.rcond), options.gram_rcond)


@cache
def epsilon(bits: int) -> float:
    """The machine epsilon of a real float of `bits` bits."""
    return float(np.finfo(f"float{bits}").eps)


@lru_cache(256)
def gram_limits(working_bits: int, result_bits: int, cutoff: float, *, inverse: bool) -> Limits:
    """The limits of the Gram rung. `inverse` says that the factor itself will be reported."""
    eps = epsilon(working_bits)
    info = np.finfo(f"float{working_bits}")
    # Refinement repairs the coefficients but not the covariance, which keeps an error of
    # eps * k**2. It must leave a third of the digits.
    error = min(1 / SUM_NOISE, epsilon(result_bits) ** (1 / 3)) if inverse else 1 / SUM_NOISE
    return Limits(
        condition=error / eps,
        raw_condition=max(2 * cutoff, SUM_NOISE * eps) ** -2,
        step=(STEP_RATIO * epsilon(result_bits) / eps) ** 2,
        smallest=float(info.tiny) / eps**2,
        largest=float(info.max) * eps**2,
        ceiling=float(np.finfo(f"float{result_bits}").max),
    )


def in_range(square: Any, limits: Limits) -> Any:
    """Whether a sum of squares is far from underflow and overflow. NaN is not."""
    return (square >= limits.smallest) & (square <= limits.largest)


def trusted(condition: Any, raw_condition: Any, limits: Limits) -> Any:
    """Whether a Cholesky factor proves full rank and is good enough to refine with."""
    return (condition <= limits.condition) & (raw_condition <= limits.raw_condition)


def converged(
    step: Any, size: Any, residual: Any, condition: Any, order: float, limits: Limits
) -> Any:
    """Whether the solution meets the contract after this step. The norms come squared."""
    return step * condition <= (size + residual * condition / order) * limits.step
