"""The array libraries under test, behind one small interface."""

import contextlib
import dataclasses
import importlib.util
import warnings
from types import SimpleNamespace

import numpy as np

import lsq_xp as lsq

LIBRARIES = ["numpy", "strict", "torch", "jax"]


class Numpy:
    """Its arrays are read-only, so that a write to an input fails."""

    name = "numpy"
    compiles = False

    def array(self, value):
        view = np.asarray(value).view()
        view.flags.writeable = False
        return view

    def host(self, array):
        return np.asarray(array)

    def double_precision(self):
        return contextlib.nullcontext()

    def lstsq(self, X, y, **options):
        """Fit NumPy data in this library, quietly, and bring every field of the result back."""
        options = {k: self.array(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", lsq.FitWarning)
            return self._fields(lsq.lstsq(self.array(X), self.array(y), **options))

    def _fields(self, value):
        if dataclasses.is_dataclass(value):
            names = [field.name for field in dataclasses.fields(value)]
            return SimpleNamespace(**{name: self._fields(getattr(value, name)) for name in names})
        return self.host(value) if hasattr(value, "shape") else value


class Strict(Numpy):
    """On a device that is not the default, which exposes a missing `device=` or a host read."""

    name = "strict"

    def __init__(self):
        import array_api_strict

        self.xp = array_api_strict

    def array(self, value):
        return self.xp.asarray(np.array(value), device=self.xp.Device("device1"))

    def host(self, array):
        return np.from_dlpack(array.to_device(self.xp.Device("CPU_DEVICE")))


class Torch(Numpy):
    name = "torch"

    def __init__(self):
        import torch

        self.torch = torch

    def array(self, value):
        return self.torch.from_numpy(np.array(value))

    def host(self, array):
        return array.numpy(force=True)


class Jax(Numpy):
    name = "jax"
    compiles = True

    def __init__(self):
        import jax

        self.jax = jax

    def array(self, value):
        return self.jax.numpy.asarray(np.asarray(value))

    def double_precision(self):
        return self.jax.enable_x64(True)


def library_named(name):
    """The library, or `None` if it is not installed."""
    kind, module = {
        "numpy": (Numpy, "numpy"),
        "strict": (Strict, "array_api_strict"),
        "torch": (Torch, "torch"),
        "jax": (Jax, "jax"),
    }[name]
    return kind() if importlib.util.find_spec(module) else None
