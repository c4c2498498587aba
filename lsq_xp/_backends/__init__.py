"""Finding the backend for a call. Only these modules name a particular array library's features."""

import importlib
from typing import Any

import array_api_compat as compat
import numpy as np

from lsq_xp._backends.base import Backend
from lsq_xp._backends.numpy_ import NUMPY

_LIBRARIES = {
    "jax": compat.is_jax_array,
    "torch": compat.is_torch_array,
    "cupy": compat.is_cupy_array,
}


def is_device_array(value: Any) -> bool:
    """Whether a value belongs to an array library other than NumPy."""
    return not isinstance(value, np.ndarray | np.generic) and compat.is_array_api_obj(value)


def _library(array: Any) -> str:
    known = (name for name, belongs in _LIBRARIES.items() if belongs(array))
    return next(known, None) or compat.array_namespace(array).__name__


def backend_for(**arguments: Any) -> Backend:
    """The backend of the one library besides NumPy that the arguments come from, if any."""
    arrays = {name: value for name, value in arguments.items() if is_device_array(value)}
    if not arrays:
        return NUMPY
    libraries = {name: _library(value) for name, value in arrays.items()}
    library, *others = set(libraries.values())
    if others:
        listed = ", ".join(f"{name} is from {library}" for name, library in libraries.items())
        raise TypeError(f"arrays of different libraries cannot meet in one call: {listed}")
    if library in _LIBRARIES:
        return importlib.import_module(f"{__name__}.{library}_").backend_for(arrays)
    return Backend.on_device_of(compat.array_namespace(*arrays.values()), arrays)
