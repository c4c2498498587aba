"""Finding the backend for a call. Only these modules name a particular array library's features."""

import importlib
from typing import Any

import array_api_compat as compat
import numpy as np

from lsq_xp._backends.base import Backend
from lsq_xp._backends.numpy_ import NUMPY

_MODULES = (
    (compat.is_jax_array, "jax_"),
    (compat.is_torch_array, "torch_"),
)


def is_device_array(value: Any) -> bool:
    """Whether a value belongs to an array library other than NumPy."""
    return not isinstance(value, np.ndarray | np.generic) and compat.is_array_api_obj(value)


def backend_for(**arguments: Any) -> Backend:
    """The backend of the one library besides NumPy that the arguments come from, if any."""
    arrays = {name: value for name, value in arguments.items() if is_device_array(value)}
    if not arrays:
        return NUMPY
    libraries = {name: compat.array_namespace(value) for name, value in arrays.items()}
    if len(set(libraries.values())) > 1:
        listed = ", ".join(f"{name} is from {_name(xp)}" for name, xp in libraries.items())
        raise TypeError(f"arrays of different libraries cannot meet in one call: {listed}")
    first = next(iter(arrays.values()))
    for belongs, module in _MODULES:
        if belongs(first):
            found: Backend = importlib.import_module(f"{__name__}.{module}").backend_for(arrays)
            return found
    return Backend.on_device_of(next(iter(libraries.values())), arrays)


def _name(xp: Any) -> str:
    return str(xp.__name__.removeprefix("array_api_compat.").partition(".")[0])
