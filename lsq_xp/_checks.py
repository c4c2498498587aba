"""Checks on options and shapes before a solve, and the report on its statuses after."""

import contextvars
import math
import numbers
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array
from lsq_xp._status import FitWarning, Status

Shape = tuple[int, ...]

_PACKAGE = os.path.dirname(__file__) + os.sep
_QUIET = contextvars.ContextVar("quiet", default=False)
_ADVICE = {
    Status.RANK_DEFICIENT: (
        "the data do not determine every coefficient, so the answer of least norm is given; "
        "drop the dependent columns, add rows, or set alpha"
    ),
    Status.INVALID_DATA: (
        "NaN or infinity in the data, data outside a model's domain, or an answer that overflows "
        "gives NaN; "
        "nan_policy='omit' skips the rows that hold NaN"
    ),
    Status.NO_DATA: "no row is usable, which gives NaN; check the weights and missing values",
    Status.NOT_CONVERGED: (
        "the iteration stopped short of a minimum, so the best point reached is given; the data "
        "may have none, or try another p0, bounds, or a larger max_steps"
    ),
}


def one_of(name: str, value: Any, *allowed: str) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")


def given(**arrays: Any) -> None:
    for name, array in arrays.items():
        if array is None:
            raise TypeError(f"{name} must be an array, got None")


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be {least} or more, got {value}")
    return int(value)


def read_rcond(rcond: Any) -> float | None:
    if rcond is None:
        return None
    if isinstance(rcond, bool) or not isinstance(rcond, numbers.Real):
        raise TypeError(f"rcond must be None or a real number, got {type(rcond).__name__}")
    if not 0 <= float(rcond) < 1:
        raise ValueError(f"rcond must be None, or at least 0 and below 1, got {rcond}")
    return float(rcond)


def matrix(name: str, shape: Shape) -> None:
    if len(shape) < 2:
        raise ValueError(
            f"{name} must have shape (..., N, M), got {shape}. Write {name}[:, None] if it is one "
            f"feature ({name}.to_frame() for a Series), or {name}[None, :] if it is one row."
        )


def has_many_targets(x_shape: Shape, y_shape: Shape) -> bool:
    """Whether y is (..., N, K). Its number of axes alone decides, and its length must agree."""
    rows, many = x_shape[-2], len(y_shape) >= len(x_shape)
    readable = many or len(y_shape) in (1, len(x_shape) - 1)
    if readable and y_shape[-2 if many else -1] == rows:
        return many
    one = (*x_shape[:-2], rows)
    hint = ""
    if many and y_shape[-1] == rows:
        spare = ", ".join(["None"] * (len(y_shape) + 1 - len(x_shape)))
        hint = f" To fit a batch of series to one design, pass X[{spare}]."
    elif readable and y_shape[-2 if many else -1] == x_shape[-1]:
        hint = " If the samples of X are its columns, pass its transpose."
    raise ValueError(
        f"y has shape {y_shape}, which does not go with X of shape {x_shape}. Expected (..., N) "
        f"with one axis fewer than X, such as {one}, for one target, or (..., N, K) with at least "
        f"as many, such as ({', '.join(map(str, one))}, K), for K targets.{hint}"
    )


def broadcast(hint: str = "", /, **batches: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*batches.values())
    except ValueError:
        listed = ", ".join(f"{name} has {shape}" for name, shape in batches.items() if shape)
        raise ValueError(f"the batch axes must broadcast, but {listed}{hint}") from None


def not_negative(backend: Backend, name: str, array: Array, *, finite: bool) -> None:
    """Refuse a negative value, or one that is not finite, if values can be seen."""
    if array is None or not backend.concrete(array) or not math.prod(array.shape):
        return
    xp = backend.xp
    with backend.context():
        wrong = (array < 0) | ~xp.isfinite(array) if finite else array < 0
        if xp.any(wrong):
            value = float(backend.constant(array)[wrong][0])
            raise ValueError(f"{name} must be {'finite and ' * finite}zero or more, got {value}")


def positive(backend: Backend, name: str, array: Array) -> None:
    """Refuse a value that is not finite and above zero, if values can be seen."""
    on_host = isinstance(array, np.ndarray)
    if on_host or backend.concrete(array):
        xp = np if on_host else backend.xp
        with backend.context():
            if not xp.all((array > 0) & xp.isfinite(array)):
                raise ValueError(f"{name} must be finite and above zero, got {array}")


def count_failures(backend: Backend, status: Array, *, settled: bool = False) -> dict[Status, int]:
    """How many problems have each status but `OK`. Nothing is known of traced values."""
    if not backend.concrete(status):
        return {}
    return {Status(code): count for code, count in backend.tally(status, settled).items() if code}


def warn(failures: dict[Status, int], total: int, advice: dict[Status, str] | None = None) -> None:
    """One warning for all the problems that are not `OK`."""
    if failures and not _QUIET.get():
        advice = _ADVICE | (advice or {})
        lines = [f"{count:,} {kind.name}: {advice[kind]}." for kind, count in failures.items()]
        count = sum(failures.values())
        head = f"{count:,} of {total:,} fits {'is' if count == 1 else 'are'} not OK."
        warn_caller(" ".join([head, *lines]))


def warn_caller(message: str) -> None:
    """A warning that is attributed to the first caller outside this package."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    level = next((n for n, file in enumerate(files, 1) if not file.startswith(_PACKAGE)), 1)
    warnings.warn(message, FitWarning, stacklevel=level)


def quietly(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a fit without its warning: a Dask task has nobody to warn."""
    context = contextvars.copy_context()
    context.run(_QUIET.set, True)
    return context.run(function, *args, **kwargs)
