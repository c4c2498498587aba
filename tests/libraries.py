"""The array libraries under test, behind one small interface."""

import contextlib
import dataclasses
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import numpy as np

import lsq_xp as lsq
from lsq_xp._backends.numpy_ import NumpyBackend
from lsq_xp._solver import ladder
from tests.cuda import double

LIBRARIES = ["numpy", "strict", "torch", "torch-as-gpu", "jax"]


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
        return self.fit(lsq.lstsq, np.asarray(X), np.asarray(y), **options)

    def fit(self, function, *arguments, **options):
        """The same for any fit. Its `predict` takes and gives NumPy arrays too."""

        def own(value):
            return self.array(value) if type(value) is np.ndarray else value

        with warnings.catch_warnings(action="ignore", category=lsq.FitWarning):
            fit = function(*map(own, arguments), **{k: own(v) for k, v in options.items()})
        fields = self._fields(fit)
        fields.predict = lambda x: self.host(fit.predict(own(x)))
        return fields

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
    name, device = "torch", "cpu"

    def __init__(self):
        import torch

        self.torch = torch

    def array(self, value):
        return self.torch.from_numpy(np.array(value)).to(self.device)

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


class TorchGpu(Torch):
    name, device = "torch-gpu", "cuda"


class TorchAsGpu(Torch):
    """CPU tensors through the code for accelerators."""

    name = "torch-as-gpu"

    @contextlib.contextmanager
    def double_precision(self):
        from lsq_xp._backends import torch_

        with mock.patch.object(torch_, "CpuBackend", torch_.GpuBackend):
            yield


class JaxGpu(Jax):
    name = "jax-gpu"

    def array(self, value):
        return self.jax.device_put(np.asarray(value), self.jax.devices("gpu")[0])


class Cupy(Numpy):
    name = "cupy"

    def __init__(self):
        import cupy

        self.xp = cupy

    def current(self):
        return contextlib.nullcontext()

    def array(self, value):
        return self.xp.asarray(np.array(value))

    def host(self, array):
        return array.get()


class CupyDouble(Cupy):
    """Its arrays are on a device that is not the current one."""

    name = "cupy-double"

    def __init__(self):
        double.install()
        super().__init__()

    def current(self):
        return double.Device(1)

    def array(self, value):
        return double.ndarray(np.array(value), 1)

    def host(self, array):
        with self.current():
            return array.on_current_device()


@contextlib.contextmanager
def by_route(route):
    """Take this route through the first rung, whatever the cost model says."""

    def forget_programs():
        if transforms := sys.modules.get("lsq_xp._backends.jax_.transforms"):
            transforms._compiled.cache_clear()
            transforms._batchable.cache_clear()

    forget_programs()
    with (
        mock.patch.object(ladder, "estimate", return_value=SimpleNamespace(route=route)),
        mock.patch.object(NumpyBackend, "shortcut", return_value=None),
    ):
        yield
    forget_programs()


def library_named(name):
    """The library, or `None` if it is not installed."""
    kinds = Numpy, Strict, Torch, TorchGpu, TorchAsGpu, Jax, JaxGpu, Cupy, CupyDouble
    try:
        return next(kind for kind in kinds if kind.name == name)()
    except ModuleNotFoundError:
        return None
