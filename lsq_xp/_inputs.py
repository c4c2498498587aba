"""Reading what callers pass: libraries, dtypes and masks. Every refusal names its argument."""

from typing import Any

import numpy as np

from lsq_xp._backends import backend_for, is_device_array
from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array


class Arguments:
    """The array arguments of one call, by name. Those that are `None` stay so."""

    def __init__(self, **values: Any) -> None:
        for name, value in values.items():
            _refuse_unsupported(name, value)
        self.backend: Backend = backend_for(**values)
        self.arrays: dict[str, Array] = {}
        self.masks: dict[str, np.ndarray] = {}
        for name, value in values.items():
            if value is not None and not is_device_array(value):
                value = _host_array(name, value)
                if type(value) is not np.ndarray:
                    if np.ma.is_masked(value):
                        self.masks[name] = np.ma.getmaskarray(value)
                    value = np.asarray(value)
            self.arrays[name] = value

    def mask_with_nan(self, name: str) -> None:
        if name in self.masks:
            self.arrays[name] = np.where(self.masks[name], np.nan, self.arrays[name])

    def _describe(self, name: str) -> tuple[bool, int | None]:
        array = self.arrays[name]
        if not isinstance(array, np.ndarray):
            return self.backend.describe(array.dtype)
        is_complex = array.dtype.kind == "c"
        return is_complex, None if array.dtype.kind in "biu" else array.itemsize * (
            4 if is_complex else 8
        )

    def precision(self, *names: str) -> tuple[Any, int]:
        """The dtype of results computed from these arguments, and the bits of its real part."""
        backend = self.backend
        kinds, widths = zip(*map(self._describe, names), strict=True)
        bits = min(
            max(32, *(bits or backend.default_bits() for bits in widths)), backend.widest_bits()
        )
        return backend.floating(bits, any(kinds)), bits

    def convert(self, name: str, dtype: Any) -> Array:
        """An argument as an array of the backend, which the solver can read as `dtype`."""
        array = self.arrays[name]
        if array is None:
            return None
        if self._describe(name)[0] and not self.backend.is_complex(dtype):
            raise TypeError(f"{name} must be real, but its dtype is {array.dtype}")
        return self.backend.asarray(array, dtype)


def _refuse_unsupported(name: str, value: Any) -> None:
    if value is None or type(value) is np.ndarray:
        return
    kind = type(value)
    if (
        hasattr(kind, "nnz")
        or hasattr(kind, "nse")
        or "sparse" in str(getattr(value, "layout", ""))
    ):
        raise TypeError(
            f"{name} is a sparse matrix ({kind.__name__}), and only dense arrays are supported. "
            "Make it dense, or use an iterative solver such as scipy.sparse.linalg.lsmr."
        )
    if hasattr(kind, "__dask_graph__") and value.__dask_graph__() is not None:
        raise TypeError(
            f"{name} is a lazy Dask collection ({kind.__name__}), which cannot be taken here and "
            "has not been loaded. lstsq, summarize and the curve fits take Dask arrays for their "
            "data, such as a DataArray's .data. Otherwise compute it first."
        )


def _host_array(name: str, value: Any) -> np.ndarray:
    """A NumPy array of numbers, possibly masked. It is not a copy unless it has to be."""
    try:
        array = np.asanyarray(value)
        if isinstance(value, list | tuple) and any(isinstance(v, np.ma.MaskedArray) for v in value):
            array = np.ma.asanyarray(value)
        if array.dtype == object:  # pandas columns of mixed or nullable types, None, Decimal
            if any(isinstance(v, str | bytes | np.datetime64 | np.timedelta64) for v in array.flat):
                raise TypeError("it holds text or dates")
            if hasattr(value, "isna"):
                array = np.where(np.asarray(value.isna()), np.nan, array)
            array = array.astype(
                complex if any(isinstance(v, complex) for v in array.flat) else float
            )
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} cannot be read as a rectangular array of numbers: {error}"
        ) from None
    if array.dtype.kind in "mM":
        raise TypeError(
            f"{name} holds dates or durations ({array.dtype}), and numbers were expected. Choose a "
            "unit, as in (t - t[0]) / np.timedelta64(1, 's')."
        )
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{name} must hold numbers, but its dtype is {array.dtype}")
    if array.itemsize > (16 if array.dtype.kind == "c" else 8):
        raise TypeError(
            f"{name} has dtype {array.dtype}, and the most precise supported is float64"
        )
    return array
