"""Reading x: dates become seconds, and digits that the working precision drops are kept apart."""

import datetime
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from lsq_xp._backends import is_device_array
from lsq_xp._inputs import Arguments, is_missing
from lsq_xp._problem import Array

DURATIONS = datetime.timedelta | np.timedelta64
TIMES = datetime.date | np.datetime64 | DURATIONS


class Kind(IntEnum):
    """What a variable was given as."""

    NUMBERS = 0
    DATES = 1
    DURATIONS = 2


class Seconds(NamedTuple):
    values: Any
    rest: np.ndarray | None = None  # what float64 could not hold of them
    kind: Kind = Kind.NUMBERS


def _time_objects(value: Any) -> np.ndarray | None:
    """Python's or pandas' dates or durations, alone or in a list or an object array, as NumPy's."""
    entries: Any = value if isinstance(value, list | tuple) else []
    if isinstance(value, TIMES):
        entries = [value]
    elif str(getattr(value, "dtype", "")) == "object":
        entries = np.asarray(value).ravel()
    first = next((v for v in entries if hasattr(v, "shape") or not is_missing(v)), None)
    if not isinstance(first, TIMES):
        return None
    scalar = np.timedelta64 if isinstance(first, DURATIONS) else np.datetime64

    def converted(entry: Any) -> Any:
        if is_missing(entry):
            return scalar("NaT", "s")
        if hasattr(entry, "to_numpy"):  # pandas keeps nanoseconds, and its dates are held in UTC
            return entry.to_numpy()
        if getattr(entry, "tzinfo", None):
            entry = entry.astimezone(datetime.UTC).replace(tzinfo=None)
        return scalar(entry)

    times = np.reshape([converted(entry) for entry in entries], np.shape(value))
    return np.ma.array(times, mask=value.mask) if np.ma.is_masked(value) else times


def in_seconds(name: str, value: Any) -> Seconds:
    """Dates as seconds since 1970 in UTC, and durations as seconds. Anything else is left alone."""
    if is_device_array(value):
        return Seconds(value)
    if (times := _time_objects(value)) is None:
        if getattr(getattr(value, "dtype", 0), "kind", "f") not in "mM":
            return Seconds(value)
        # A pandas index with a time zone has to be told the dtype.
        times = np.asanyarray(value, "M8[ns]" if hasattr(value.dtype, "tz") else None)
    if times.dtype.kind == "m" and np.datetime_data(times.dtype)[0] in "YM":
        raise ValueError(
            f"{name} is in months or years, which have no fixed length. Give it in days."
        )
    whole = times.astype(f"{times.dtype.kind}8[s]")
    fraction = (times - whole) / np.timedelta64(1, "s")  # NaN for NaT
    counted = whole.astype(np.int64)
    values = counted + fraction
    rest = np.nan_to_num(np.asarray((counted - values) + fraction))
    return Seconds(values, rest if rest.any() else None, Kind(1 + (times.dtype.kind == "m")))


def split(arguments: Arguments, name: str, bits: int, rest: Any) -> tuple[Array, Array | None]:
    """A real argument in `bits` bits, and what that rounded away, if anything can have been."""
    backend, raw = arguments.backend, arguments.arrays[name]
    dtype, high = backend.floating(bits), arguments.convert(name, backend.floating(bits))
    if isinstance(raw, np.ndarray):
        with np.errstate(all="ignore"):
            high = raw.astype(f"float{bits}", copy=False)
            if raw.dtype.kind in "iu" and raw.itemsize * 8 >= bits:
                bottom = raw % 2048
                rest = ((raw - bottom).astype(float) - high) + bottom
                rest = rest if rest.any() else None
            elif raw.itemsize * 8 > bits:
                rest = np.nan_to_num(raw - high, posinf=0, neginf=0) + (0 if rest is None else rest)
        return high, None if rest is None else np.asarray(rest, high.dtype)
    if backend.describe(raw.dtype)[1] is not None or backend.xp.isdtype(raw.dtype, "bool"):
        return high, None
    with backend.context():
        high = backend.cast(high, dtype)
        return high, backend.cast(raw - backend.cast(high, raw.dtype), dtype)
