"""Choosing the form, and the route through the first rung, by predicted time."""

import math
import operator
from functools import lru_cache
from typing import NamedTuple

from lsq_xp._cost import work
from lsq_xp._cost.profile import Profile
from lsq_xp._cost.sizes import Sizes, Traits
from lsq_xp._problem import Method
from lsq_xp._solver.limits import STEP_RATIO, SUM_NOISE, epsilon

# Gram-sized arrays that are alive at once: the matrix, its factor and the inverse of that.
GRAM_COPIES = 3
# The larger form must promise this share of the time or less, since data may yet defeat it.
WORTH_THE_RISK = 0.95
# One problem of this many elements has nothing to gain, and NumPy has a shortcut for it.
ALL_OVERHEAD = 2**14


class Estimate(NamedTuple):
    seconds: float
    bytes: int  # beyond the inputs
    route: str


def seconds(route: str, sizes: Sizes, method: Method, traits: Traits, profile: Profile) -> float:
    return sum(map(operator.mul, work.count(route, sizes, method, traits), profile.prices))


@lru_cache(1024)
def estimate(sizes: Sizes, method: Method, traits: Traits, profile: Profile) -> Estimate:
    """The fastest route for one form."""
    time, route = min(
        (seconds(route, sizes, method, traits, profile), route)
        for route in traits.routes
        if work.takes(route, sizes, method)
    )
    held, (order, _) = sizes.held(route, method), sizes.sides(method)
    together = min(sizes.count, max(traits.piece // held, 1))
    temporaries = together * GRAM_COPIES * order**2 + min(together * held, traits.piece)
    results = sizes.count * sizes.targets * (sizes.columns + 2 + sizes.stats * sizes.columns**2)
    return Estimate(time, (temporaries + results) * sizes.item, route)


def kernel_seconds(sizes: Sizes, features: int, traits: Traits, profile: Profile) -> float:
    """The time to make and factor a triangle of the kernel matrix of these rows."""
    entries = sizes.rows**2 / 2
    counted = work.Work(
        launch=work.QR_LAUNCHES * 2 * math.ceil(sizes.rows / 256),
        byte=12 * entries * sizes.item,
        product=entries * (features + sizes.rows / 3) * sizes.bits / 64,
        entry=sizes.rows * min(sizes.rows, 256),
    )
    return sum(map(operator.mul, counted, profile.prices))


def least_penalty(sizes: Sizes) -> float:
    """The alpha from which one refinement proves the larger form right, on data of unit scale."""
    eps, trace = epsilon(sizes.bits), sizes.rows * sizes.columns
    largest = (math.sqrt(sizes.rows) + math.sqrt(sizes.columns)) ** 2
    return max(math.sqrt(eps * largest * trace / STEP_RATIO), SUM_NOISE * eps * trace)


def choose(
    sizes: Sizes, estimates: dict[Method, Estimate], alpha: float | None, memory: float
) -> tuple[Method, str]:
    """The form, and why. `alpha` is `None` if its value is not known."""
    natural = sizes.natural
    if sizes.count == 1 and sizes.rows * sizes.columns <= ALL_OVERHEAD:
        return natural, "the problem is small"
    (larger,) = estimates.keys() - {natural}
    ratio = estimates[larger].seconds / estimates[natural].seconds
    if ratio > WORTH_THE_RISK:
        return natural, "it is predicted to be faster" if ratio > 1 else "the times are close"
    if sizes.factor:
        return natural, "statistics need its factor"
    if alpha is None:
        return natural, f"alpha is an array, which may leave the {larger} Gram matrix singular"
    if alpha < least_penalty(sizes):
        return natural, (
            f"the {larger} Gram matrix is singular, or nearly so, for an alpha under "
            f"{least_penalty(sizes):.1g}"
        )
    if estimates[larger].bytes > memory:
        return natural, f"the {larger} form does not fit in memory"
    return larger, "it is predicted to be faster"
