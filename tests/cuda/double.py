"""A stand-in for CuPy, on NumPy, that enforces its limits and counts its waits for the device.

It notes each name and keyword that it is asked for. `wheel.py` checks those against the real CuPy.
"""

import contextlib
import operator
import sys
import types

import numpy as np

from tests.cuda.host_kernel import RawKernel

USED = set()  # (dotted name, count of positional arguments or None if not called, keywords)
STATE = types.SimpleNamespace(device=0, waits=0, calls=0)


class Device:
    def __init__(self, number):
        self.id, self._outer = number, []

    def __eq__(self, other):
        return self.id == other.id

    def __enter__(self):
        self._outer.append(STATE.device)
        STATE.device = self.id

    def __exit__(self, *_):
        STATE.device = self._outer.pop()

    @property
    def mem_info(self):
        USED.add(("cupy.cuda.Device.mem_info", None, ()))
        return 2**36, 2**36


class ndarray:
    __array_ufunc__ = None

    def __init__(self, values, number=None):
        self._values = np.asarray(values)
        self.device = Device(STATE.device if number is None else number)

    def on_current_device(self):
        assert self.device.id == STATE.device, "an array is used while another device is current"
        return self._values

    def __array__(self, *args, **kwargs):
        raise TypeError("a device array does not convert to NumPy implicitly")

    def __getattr__(self, name):
        if name not in ("shape", "ndim", "dtype", "strides", "itemsize", "mT", "tolist"):
            raise AttributeError(name)
        USED.add((f"cupy.ndarray.{name}", None, ()))
        STATE.waits += name == "tolist"
        value = getattr(self._values, name)
        return ndarray(value, self.device.id) if name == "mT" else value

    def __getitem__(self, key):
        parts = key if isinstance(key, tuple) else (key,)
        if not any(isinstance(part, ndarray) for part in parts):  # a view launches nothing
            return ndarray(self._values[key], self.device.id)
        STATE.waits += any(isinstance(part, ndarray) and part.dtype == bool for part in parts)
        return _call(operator.getitem, self, key)

    def __setitem__(self, key, value):
        _call(operator.setitem, self, key, value)


def _unwrap(value):
    assert not isinstance(value, np.ndarray), "a NumPy array meets a device array"
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrap, value))
    return value.on_current_device() if isinstance(value, ndarray) else value


def _wrap(value):
    if isinstance(value, tuple):
        return tuple(map(_wrap, value))
    return ndarray(value) if isinstance(value, np.ndarray | np.generic) else value


def _call(function, *args, **kwargs):
    STATE.calls += 1
    with np.errstate(all="ignore"):
        return _wrap(function(*_unwrap(args), **kwargs))


def _read(convert):
    def read(self):
        STATE.waits += 1
        return convert(self._values)

    return read


_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or neg invert iadd isub"
for _name in [*_OPERATORS.split(), "lt", "le", "gt", "ge", "eq", "ne"]:
    _function = getattr(operator, f"__{_name}__")
    setattr(ndarray, f"__{_name}__", lambda *args, f=_function: _call(f, *args))
    setattr(ndarray, f"__r{_name}__", lambda a, b, f=_function: _call(f, b, a))
for _convert in bool, int, float, complex:
    setattr(ndarray, f"__{_convert.__name__}__", _read(_convert))


def _nonzero(a):
    STATE.waits += 1
    return np.nonzero(a)


def _each(function, a, *others):
    results = [function(a[i], *(other[i] for other in others)) for i in np.ndindex(a.shape[:-2])]
    return np.reshape(results, (*a.shape[:-2], *results[0].shape))


def _cholesky(a):
    """A failure stops at its pivot and leaves the rest as it was: finite, positive and wrong."""

    def factor(matrix):
        with contextlib.suppress(np.linalg.LinAlgError):
            return np.linalg.cholesky(matrix)
        lower = np.tril(matrix)
        for j in range(len(lower)):
            pivot = (lower[j, j] - np.vdot(lower[j, :j], lower[j, :j])).real
            if not pivot > 0:
                break
            lower[j, j] = np.sqrt(pivot)
            lower[j + 1 :, j] = (
                lower[j + 1 :, j] - lower[j + 1 :, :j] @ lower[j, :j].conj()
            ) / lower[j, j]
        return lower

    return _each(factor, a)


def _solve_triangular(a, b):
    assert a.shape[:-2] == b.shape[:-2], "solve_triangular does not broadcast"
    x = np.array(b, a.dtype)
    for i in reversed(range(a.shape[-1])):
        x[..., i, :] -= (a[..., i : i + 1, i + 1 :] @ x[..., i + 1 :, :])[..., 0, :]
        x[..., i, :] /= a[..., i, i, None]
    return x


def _qr(a):
    assert a.ndim == 2, "qr loops over a stack"
    return tuple(np.linalg.qr(a))


def _svd(a):
    assert a.ndim == 2 or a.shape[-1] <= 32, "svd loops over a stack of larger matrices"
    return tuple(np.linalg.svd(a))


def _eigh(a):
    assert a.ndim == 2 or 1 < a[..., 0, 0].size <= 2**14, "a stack goes to Jacobi's method, whole"
    return tuple(np.linalg.eigh(a))


def _empty(shape, dtype):
    return np.full(shape, 123, dtype)


FUNCTIONS = {
    "cupy.nonzero": _nonzero,
    "cupy.empty": _empty,
    "cupy.remainder": lambda x, p: x - np.floor(x / p) * p,
    "cupy.linalg.cholesky": _cholesky,
    "cupy.linalg.qr": _qr,
    "cupy.linalg.svd": _svd,
    "cupy.linalg.eigh": _eigh,
    "cupy.linalg.inv": np.linalg.inv,
    "cupyx.scipy.linalg.solve_triangular": _solve_triangular,
}
# These take or give host objects.
HOST_FUNCTIONS = {
    "cupy.asarray": lambda values: ndarray(values.copy()),
    "cupy.finfo": np.finfo,
    "cupy.cuda.runtime.getDeviceProperties": lambda device: {"name": b"no card"},
    "cupy.RawKernel": RawKernel,
    "cupyx.errstate": lambda linalg: contextlib.nullcontext(),
}


class _Module(types.ModuleType):
    def __getattr__(self, name):
        dotted = f"{self.__name__}.{name}"
        known = dotted in FUNCTIONS or dotted in HOST_FUNCTIONS
        if name.startswith("_") or not (known or self.__name__ == "cupy"):
            raise AttributeError(f"{dotted} is not known to be batched")
        value = FUNCTIONS.get(dotted) or HOST_FUNCTIONS.get(dotted) or getattr(np, name)
        if not known and (isinstance(value, type) or not callable(value)):
            USED.add((dotted, None, ()))
            return value

        def call(*args, **kwargs):
            USED.add((dotted, len(args), tuple(sorted(kwargs))))
            return (
                value(*args, **kwargs)
                if dotted in HOST_FUNCTIONS
                else _call(value, *args, **kwargs)
            )

        return call


def install():
    names = "cupy cupy.linalg cupy.cuda cupy.cuda.runtime cupyx cupyx.scipy cupyx.scipy.linalg"
    for name in names.split():
        module = sys.modules.setdefault(name, _Module(name))
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    sys.modules["cupy"].ndarray = ndarray
