"""Reading x: dates become seconds, and digits that the working precision drops are kept apart."""

import datetime
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from lsq_xp._backends import is_device_array
from lsq_xp._inputs import Arguments
from lsq_xp._problem import Array


class Kind(IntEnum):
    """What a variable was given as."""

    NUMBERS = 0
    DATES = 1
    DURATIONS = 2


class Seconds(NamedTuple):
    values: Any
    rest: np.ndarray | None = None  # what float64 could not hold of them
    kind: Kind = Kind.NUMBERS


def in_seconds(name: str, value: Any) -> Seconds:
    """Dates as seconds since 1970 in UTC, and durations as seconds. Anything else is left alone."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    if getattr(getattr(value, "dtype", 0), "char", "") == "O" and value.size:
        first = np.asarray(value).flat[0]
    if isinstance(first, datetime.date | datetime.timedelta | np.datetime64 | np.timedelta64):
        kind = "m" if isinstance(first, datetime.timedelta | np.timedelta64) else "M"
        times = np.asarray(value, f"{kind}8" + "[us]" * (not isinstance(first, np.generic)))
    elif is_device_array(value) or getattr(getattr(value, "dtype", 0), "kind", "f") not in "mM":
        return Seconds(value)
    else:  # a pandas index with a time zone has to be told the dtype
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
