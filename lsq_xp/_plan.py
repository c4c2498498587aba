"""The public `plan`, and the cache that makes it cheap."""

import sys
from typing import Any

import numpy as np

from lsq_xp._backends import is_device_array
from lsq_xp._backends.base import Backend
from lsq_xp._call import Call
from lsq_xp._cost.profile import ACTIVE
from lsq_xp._planning import Plan

MOST_CACHED = 1024
_CACHE: dict[Any, tuple[Plan, Backend, int]] = {}
_PLAIN = {type(None), bool, int, float, str}


def plan(
    X: Any, y: Any, *, alpha: Any = 0.0, weights: Any = None, intercept: bool = False,
    nan_policy: str = "propagate", method: str = "auto", rcond: float | None = None,
    stats: bool = False,
) -> Plan:  # fmt: skip
    """Say how `lstsq` would solve this call, without solving it.

    It takes the arguments of `lstsq`, and reads their shapes, dtypes and device, and `alpha` if
    that is a plain number. Arrays may be traced, or be `jax.ShapeDtypeStruct`.

    Returns
    -------
    Plan

    Examples
    --------
    >>> import numpy as np
    >>> import lsq_xp as lsq
    >>> lsq.plan(np.empty((100, 5000)), np.empty(100), alpha=1.0).method
    'dual'
    """
    values = X, y, alpha, weights, intercept, nan_policy, method, rcond, stats
    key = tuple([(type(v), v) if type(v) in _PLAIN else _describe(v) for v in values])
    if key in _CACHE:
        found, backend, bits = _CACHE[key]
        profile = found.profile
        if (
            ACTIVE.get((profile.library, profile.device)) is profile
            and bits == backend.widest_bits()
        ):
            return found

    def make(arrays: dict[str, Any]) -> None:
        call = Call(
            **given | arrays, intercept=intercept, nan_policy=nan_policy, rcond=rcond, stats=stats
        )
        made.append((call.plan(method), call.backend, call.backend.widest_bits()))

    given = {"X": X, "y": y, "alpha": alpha, "weights": weights}
    made: list[tuple[Plan, Backend, int]] = []
    abstract = {name: value for name, value in given.items() if _is_abstract(value)}
    sys.modules["jax"].eval_shape(make, abstract) if abstract else make({})
    if None not in key:
        if len(_CACHE) >= MOST_CACHED:
            _CACHE.clear()
        _CACHE[key] = made[0]
    return made[0][0]


def _is_abstract(value: Any) -> bool:
    return type(value).__name__ == "ShapeDtypeStruct"


def _describe(value: Any) -> Any:
    """All of an array that a plan depends on, or `None` if that takes a closer look."""
    if type(value) is np.ndarray:
        return (value.shape, value.dtype) if value.ndim else None
    if _is_abstract(value) or is_device_array(value):
        return type(value), value.shape, value.dtype, str(getattr(value, "device", None))
    return None
