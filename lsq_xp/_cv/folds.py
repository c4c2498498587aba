"""What is settled on the host before any arithmetic: the folds, and which alphas share a factor."""

import math
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lsq_xp._backends import backend_for, is_device_array
from lsq_xp._inputs import is_missing
from lsq_xp._solver.limits import epsilon


class Folds(NamedTuple):
    """It is hashable. Without `packed` labels, every row is a fold."""

    count: int  # type: ignore[assignment]
    packed: bytes | None = None

    @property
    def labels(self) -> np.ndarray:
        if self.packed is None:
            return np.arange(self.count, dtype=np.int32)
        return np.frombuffer(self.packed, np.int32).copy()

    def stacks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Runs of folds of like size: their rows, padded to the longest, and which are real."""
        rows, sizes = np.argsort(self.labels, stable=True), np.bincount(self.labels)
        starts, first = np.cumsum(sizes) - sizes, 0
        while first < self.count:
            own = slice(first, int(np.count_nonzero(2 * sizes > sizes[first])))
            places = np.arange(sizes[first])
            real = places < sizes[own, None]
            yield rows[starts[own, None] + places * real], real
            first = own.stop


def read_folds(cv: Any, rows: int) -> Folds:
    """Folds are numbered from the largest down."""
    if cv is None:
        return Folds(max(rows, 1))
    if isinstance(cv, numbers.Integral) and not isinstance(cv, bool):
        count = int(cv)
        if not 2 <= count <= rows:
            raise ValueError(f"cv must be from 2 folds to the {rows} rows of X, got {cv}")
        cv = np.repeat(np.arange(count), rows // count + (np.arange(count) < rows % count))
    if is_device_array(cv):
        backend = backend_for(cv=cv)
        if not backend.concrete(cv):
            raise TypeError("cv decides shapes, so it cannot be traced. Pass it as a NumPy array.")
        cv = backend.listed(cv) if cv.ndim == 1 else np.empty(tuple(cv.shape))
    labels = np.asarray(cv)
    if labels.shape != (rows,):
        found = f"shape {labels.shape}" if labels.ndim else repr(cv)
        raise ValueError(
            f"cv must be None, a number of folds, or {rows} fold labels, one for each row, "
            f"got {found}" + ". lsq_xp.sklearn.RidgeCV takes a splitter." * hasattr(cv, "split")
        )
    gaps = np.vectorize(is_missing, [bool])(labels) if labels.dtype == object else labels != labels
    if missing := np.count_nonzero(gaps | cv.mask if np.ma.is_masked(cv) else gaps):
        raise ValueError(f"cv must have a fold label for each row, and {missing:,} are missing")
    _, labels, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise ValueError("cv must name two folds or more, but every row has the same label")
    if len(sizes) == rows:
        return Folds(rows)
    places = np.argsort(np.argsort(-sizes, stable=True))
    return Folds(len(sizes), places[labels].astype(np.int32).tobytes())


class Group(NamedTuple):
    """Alphas whose inverses all come from the factor at one reference."""

    reference: float
    members: tuple[int, ...]


def group_alphas(alphas: list[float], bits: int) -> tuple[Group, ...]:
    """An alpha r times the reference, or 1 / r times, has an error of r eps. A third of the digits
    may go that way. Zero is a group of its own."""
    span, groups = epsilon(bits) ** (-2 / 3), []
    waiting = sorted(range(len(alphas)), key=alphas.__getitem__)
    while waiting:
        least = alphas[waiting[0]]
        own = tuple(i for i in waiting if alphas[i] <= least * span)
        groups.append(Group(math.sqrt(least) * math.sqrt(alphas[own[-1]]), own))
        waiting = waiting[len(own) :]
    return tuple(groups)
