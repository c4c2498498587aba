"""Which form a call to `lstsq` would use, at what cost, and why."""

import math
from dataclasses import dataclass
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from lsq_xp._backends.base import Backend
from lsq_xp._batch import arrange
from lsq_xp._cost.choice import GRAM_COPIES, Estimate, choose, estimate
from lsq_xp._cost.profile import Profile
from lsq_xp._cost.sizes import Sizes, Traits
from lsq_xp._layout import Layout
from lsq_xp._problem import Method, Options, tree_map

# Less than this is never too much, and spares asking the device.
SURELY_FITS = 2**28
ROUTES = {
    "blocks": "Gram matrix, in blocks",
    "shared": "one design for all the weights",
    "qr": "QR, then one product with the targets",
    "batch": "fused kernel, across problems",
    "sweep": "fused kernel, across rows",
    "cuda": "fused CUDA kernel",
}


@dataclass(frozen=True, repr=False)
class Plan:
    """How `lstsq` would solve a batch. It prints as a table.

    Attributes
    ----------
    method : {"primal", "dual"}
    seconds : mapping
        The predicted time of each form, warm, if no problem is ill-conditioned.
    bytes : mapping
        The predicted memory of each form, beyond the inputs.
    reason : str
    profile : Profile
    """

    method: Method
    reason: str
    profile: Profile
    _estimates: tuple[Estimate, Estimate]

    def _each(self, field: str) -> Any:
        values = (getattr(own, field) for own in self._estimates)
        return MappingProxyType(dict(zip(("primal", "dual"), values, strict=True)))

    @property
    def seconds(self) -> MappingProxyType[str, float]:
        return self._each("seconds")

    @property
    def bytes(self) -> MappingProxyType[str, int]:
        return self._each("bytes")

    def __repr__(self) -> str:
        rows = [
            f"{'*' if form == self.method else ' '} {form:7}{self.seconds[form] * 1e3:11,.2f} ms"
            f"{self.bytes[form] / 1e6:11,.1f} MB  {ROUTES[route]}"
            for form, route in self._each("route").items()
        ]
        profile = self.profile
        return "\n".join([
            f"Plan: {self.method}, because {self.reason}.",
            f"  {'form':7}{'time':>14}{'memory':>14}  first rung",
            *rows,
            f"Profile of {profile.library}: {profile.source}.",
        ])  # fmt: skip


class Shapes(NamedTuple):
    """The shapes of a call's arrays. `split` says that targets may differ in their gaps."""

    X: tuple[int, ...]
    y: tuple[int, ...]
    weights: tuple[int, ...] | None
    alpha: tuple[int, ...] | None
    many: bool
    split: bool


def make_plan(
    backend: Backend, options: Options, shapes: Shapes, method: str, alpha: float | None
) -> Plan:
    """Plan a call, or refuse one that cannot fit. `alpha` is `None` if its value is not known."""
    sizes = _sizes(options._replace(dtype=None), shapes, backend.is_complex(options.dtype))
    costs = backend.worker().costs()
    plan = _plan(sizes, method, alpha, math.inf, *costs)
    if plan.bytes[plan.method] > SURELY_FITS:
        plan = _plan(sizes, method, alpha, backend.memory(), *costs)
    return plan


@lru_cache(256)
def _sizes(options: Options, shapes: Shapes, is_complex: bool) -> Sizes:
    """Lay out arrays that take no memory, just as the real ones will be."""
    X, y, weights, alpha = (
        None if shape is None else np.broadcast_to(0, [n or 1 for n in shape])
        for shape in shapes[:4]
    )
    problem, _ = arrange(shapes.many, shapes.split, X, y, weights, alpha, None)
    folded = tree_map(Layout(np, problem, separate=shapes.split).fold, problem)
    options = options._replace(omit=options.omit or shapes.split, measure=options.stats)
    return Sizes.of(options, folded, is_complex)


@lru_cache(256)
def _plan(
    sizes: Sizes, method: Any, alpha: float | None, memory: float, traits: Traits, profile: Profile
) -> Plan:
    primal, dual = (estimate(sizes, form, traits, profile) for form in ("primal", "dual"))
    reason = "it is forced"
    if method == "auto":
        method, reason = choose(sizes, {"primal": primal, "dual": dual}, alpha, memory)
    elif method != sizes.natural and (alpha == 0 or sizes.factor):
        need = "statistics need" if sizes.factor else "a fit without a penalty needs"
        reason += f", though {need} the {sizes.natural} Gram matrix, which is used"
    _refuse_oversized(sizes, method, memory)
    return Plan(method, reason, profile, (primal, dual))


def _refuse_oversized(sizes: Sizes, method: Method, memory: float) -> None:
    order, length = sizes.sides(method)
    if order > length and GRAM_COPIES * order**2 * sizes.item > memory:
        raise ValueError(
            f"method={method!r} needs a {order:,} x {order:,} Gram matrix of "
            f"{gigabytes(order**2 * sizes.item)}, {GRAM_COPIES} times over, and the device has "
            f"{gigabytes(memory)}. Use method='auto', which gives the same answer through a "
            f"{length:,} x {length:,} one."
        )
    size = sizes.stats * sizes.count * sizes.columns**2 * sizes.targets * sizes.item
    if GRAM_COPIES * size > memory:
        raise ValueError(
            f"stats=True needs a {sizes.columns:,} x {sizes.columns:,} covariance for each fit, "
            f"{gigabytes(size)} in all and {GRAM_COPIES} times that to work in, and the device has "
            f"{gigabytes(memory)}. Fit fewer at a time, or leave stats off."
        )


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB"
