"""Sending a call that has Dask arrays to `_dask`. This module does not load Dask."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from lsq_xp._problem import leaves

P = ParamSpec("P")
T = TypeVar("T")


def is_lazy(*values: Any) -> bool:
    """Whether any is a Dask array, or a tuple or a result that holds one."""
    kind = getattr(sys.modules.get("dask.array"), "Array", None)
    return kind is not None and any(isinstance(leaf, kind) for leaf in leaves(values))


def takes_dask(handler: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """The function of `_dask` with this name gets the decorated one, and its arguments by name."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def either(*args: P.args, **kwargs: P.kwargs) -> T:
            if "dask.array" not in sys.modules or not is_lazy(*args, *kwargs.values()):
                return function(*args, **kwargs)
            named = inspect.signature(function).bind(*args, **kwargs).arguments
            return getattr(importlib.import_module("lsq_xp._dask"), handler)(either, **named)

        return either

    return decorate
