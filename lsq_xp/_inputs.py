"""Reading what callers pass: libraries, dtypes and masks. Every refusal names its argument."""

from typing import Any

import numpy as np

from lsq_xp._backends import backend_for, is_device_array
from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array

_CHOOSE_A_UNIT = "Choose a unit, as in (t - np.datetime64('2020')) / np.timedelta64(1, 'D')."
# For entries that are not numbers, by the name of their type.
_REMEDIES = {
    "text": "Convert text, with astype(float), np.datetime64 or pd.Timedelta, or leave it out.",
    "Period": "Use to_timestamp(), or a number such as its year.",
    "DateOffset": "It has no fixed length: give a duration, such as pd.Timedelta(days=365.25).",
    **dict.fromkeys(
        ("Timestamp", "Timedelta", "date", "datetime", "timedelta", "datetime64", "timedelta64"),
        f"Only the x of a curve may hold dates. {_CHOOSE_A_UNIT}",
    ),
}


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


def is_missing(value: Any) -> bool:
    """None, NaN, NaT, or the NA of pandas, which has no truth value."""
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def _refuse_objects(name: str, value: Any, array: np.ndarray) -> None:
    """Name the first entry that is text or a date, and what to do about it."""
    for place, entry in enumerate(array.flat):
        kind = "text" if isinstance(entry, str | bytes) else type(entry).__name__
        if remedy := _REMEDIES.get(kind):
            columns = getattr(value, "columns", None)
            where = "" if columns is None else f" in column {columns[place % len(columns)]!r}"
            shown = entry.item() if kind == "text" and isinstance(entry, np.generic) else entry
            raise TypeError(f"{name} must hold numbers, but has {shown!r}{where}. {remedy}")


def _host_array(name: str, value: Any) -> np.ndarray:
    """A NumPy array of numbers, possibly masked. It is not a copy unless it has to be."""
    unreadable = f"{name} cannot be read as a rectangular array of numbers"
    try:
        array = np.asanyarray(value)
        if isinstance(value, list | tuple) and any(isinstance(v, np.ma.MaskedArray) for v in value):
            array = np.ma.asanyarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{unreadable}: {error}") from None
    if array.dtype.kind in "OSUT":  # pandas columns of mixed or nullable types, None, Decimal
        kinds = {kind.__name__: kind for kind in set(map(type, array.flat))}
        if kinds.keys() & _REMEDIES or any(issubclass(k, str | bytes) for k in kinds.values()):
            _refuse_objects(name, value, array)
        try:
            if kinds.keys() & {"NAType", "NaTType"}:
                array, entries = array.copy(), np.asarray(array)
                np.asarray(array)[np.vectorize(is_missing, [bool])(entries)] = np.nan
            is_complex = any(issubclass(k, complex | np.complexfloating) for k in kinds.values())
            array = array.astype(complex if is_complex else float)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{unreadable}: {error}") from None
    if array.dtype.kind in "mM":
        raise TypeError(
            f"{name} holds dates or durations ({array.dtype}), and numbers were expected. "
            + _CHOOSE_A_UNIT
        )
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{name} must hold numbers, but its dtype is {array.dtype}")
    if array.itemsize > (16 if array.dtype.kind == "c" else 8):
        raise TypeError(
            f"{name} has dtype {array.dtype}, and the most precise supported is float64"
        )
    return array
