"""One call to a fit of series, or to its prediction: x and y read, with their samples put last."""

import numbers
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lsq_xp import _checks
from lsq_xp._backends.base import Backend
from lsq_xp._call import Call
from lsq_xp._curves.abscissa import in_seconds, split
from lsq_xp._inputs import Arguments
from lsq_xp._layout import with_axes
from lsq_xp._lazy import takes_dask
from lsq_xp._problem import Array, Options, tree_map
from lsq_xp._results import STATIC, Fit


class Samples(NamedTuple):
    """How the samples came, which a prediction follows."""

    axis: int  # counted from the end
    dated: bool


def _samples_last(backend: Backend, axis: int, array: Array) -> Array:
    """An array with one axis holds the samples, whatever `axis` is."""
    if axis == -1 or array.ndim < 2:
        return array
    xp = np if isinstance(array, np.ndarray) else backend.xp
    with backend.context():
        return xp.moveaxis(with_axes(array, max(array.ndim, -axis)), axis, -1)


def read_variables(
    x: Any, axis: Any, **others: Any
) -> tuple[Arguments, Samples, dict[str, Array], Array | None]:
    """The arguments, x by name, and the low part of the first x. The first of `others` joins x in
    setting the precision. Those called y and weights have their samples put last, as x has."""
    named = {f"x[{i}]": own for i, own in enumerate(x)} if isinstance(x, Several) else {"x": x}
    _checks.given(**named)
    seconds = {name: in_seconds(name, value) for name, value in named.items()}
    arguments = Arguments(**{name: own.values for name, own in seconds.items()}, **others)
    arrays = arguments.arrays
    sampled = [name for name in (*named, "y", "weights") if arrays.get(name) is not None]
    if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
        raise TypeError(f"axis must be an integer, got {axis!r}")
    axes, place = max(arrays[name].ndim for name in sampled), int(axis)
    if "y" in arrays and not -max(axes, 1) <= place < max(axes, 1):
        raise ValueError(f"axis is {axis}, and the data have {axes} axes")
    samples = Samples(place - axes if place >= 0 else place, any(s.dated for s in seconds.values()))

    _, bits = arguments.precision(*named, next(iter(others)))
    parts = {name: split(arguments, name, bits, own.rest) for name, own in seconds.items()}
    arrays.update({name: high for name, (high, _) in parts.items()})
    for name in sampled:
        arrays[name] = _samples_last(arguments.backend, samples.axis, arrays[name])
        if name in arguments.masks:
            mask = _samples_last(arguments.backend, samples.axis, arguments.masks[name])
            arguments.masks[name] = mask
    low = next(iter(parts.values()))[1]
    low = low if low is None else _samples_last(arguments.backend, samples.axis, low)
    return arguments, samples, {name: arrays[name] for name in named}, low


class Several(tuple[Any, ...]):
    """More than one independent variable."""


def _columns(arguments: Arguments, variables: dict[str, Array]) -> Array:
    """The variables as the columns of a matrix, with NaN where they are masked."""
    backend = arguments.backend
    for name in variables:
        arguments.mask_with_nan(name)
    first, *others = columns = [arguments.arrays[name] for name in variables]
    if not others:
        return first[..., None]
    if all(isinstance(column, np.ndarray) for column in columns):
        return np.stack(np.broadcast_arrays(*columns), axis=-2).mT
    dtype, _ = arguments.precision(*variables)
    with backend.context():
        columns = [backend.asarray(column, dtype) for column in columns]
        return backend.xp.stack(backend.xp.broadcast_arrays(*columns), axis=-2).mT


class Series(Call):
    """A `Call` whose X holds the variables x. `parameters` are arrays with batch axes of their
    own, each with the number of its last axes that are not."""

    def __init__(
        self, x: Any, y: Any, *, weights: Any, axis: Any, alpha: Any = 0.0,
        parameters: dict[str, tuple[Any, int]] | None = None, **options: Any,
    ) -> None:  # fmt: skip
        _checks.given(y=y)
        others = {name: value for name, (value, _) in (parameters or {}).items()}
        read, self.samples, variables, low = read_variables(
            x, axis, y=y, weights=weights, alpha=alpha, **others
        )
        shapes = {n: tuple(a.shape) for n, a in read.arrays.items() if a is not None}
        sampled = {n: shapes[n] for n in (*variables, "y", "weights") if n in shapes}
        if len({shape[-1:] for shape in sampled.values()}) > 1 or not shapes["y"]:
            listed = ", ".join(f"{n} has {s[-1] if s else 'none'}" for n, s in sampled.items())
            raise ValueError(f"the samples along axis {axis} must be as many, but {listed}")
        cores = dict.fromkeys(sampled, 1) | {n: c for n, (_, c) in (parameters or {}).items()}
        _checks.broadcast(**{n: s[: len(s) - cores.get(n, 0)] for n, s in shapes.items()})

        X, axes = _columns(read, variables), max(map(len, sampled.values()))
        if masks := [read.masks[name] for name in variables if name in read.masks]:
            hidden = np.logical_or.reduce(np.broadcast_arrays(*masks))
            X = np.ma.array(X, mask=np.broadcast_to(hidden[..., None], X.shape))
        y, weights = (
            np.ma.array(read.arrays[name], mask=read.masks[name])
            if name in read.masks
            else read.arrays[name]
            for name in ("y", "weights")
        )
        self.padding = axes + 1 - X.ndim  # the axes that x gains
        super().__init__(
            with_axes(X, axes + 1), with_axes(y, axes), weights=weights, alpha=alpha, **options,
            **others, low=None if low is None else low[..., None],
        )  # fmt: skip
        if masked := [name for name in others if name in self.arguments.masks]:
            raise ValueError(f"{masked[0]} must have no masked entry")
        self.options = self.options._replace(method="primal")

    def real(self, name: str) -> Array:
        return self.arguments.convert(name, self.backend.floating(self.options.bits))

    def refuse_complex(self) -> None:
        if self.backend.is_complex(self.options.dtype):
            raise TypeError(f"y must be real, but its dtype is {self.arguments.arrays['y'].dtype}")


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class SeriesFit(Fit):
    _axis: int = field(metadata=STATIC, repr=False)
    _dated: bool = field(metadata=STATIC, repr=False)

    @takes_dask("predict_series")
    def predict(self, x: Any) -> Array:
        """Evaluate each fitted curve.

        Parameters
        ----------
        x : array, shape (..., N), or a scalar
            Its batch axes broadcast against the fit's. A masked entry gives NaN.

        Returns
        -------
        array
            Its samples are along the axis that those of y were.
        """
        read, samples, variables, low = read_variables(
            self._variables(x), self._axis, fit=self._values()
        )
        if samples.dated and not self._dated:
            raise TypeError("x holds dates or durations, and the fit was made to plain numbers")
        backend, options = read.backend, Options(*read.precision(*variables, "fit"), "primal")
        X = _columns(read, variables)
        scalar, dtype = X.ndim == 1, backend.floating(options.bits)
        X, low = tree_map(
            lambda a: backend.asarray(with_axes(a, max(a.ndim, 2)), dtype),
            (X, None if low is None else low[..., None]),
        )
        _checks.broadcast(x=tuple(X.shape[:-2]), fit=tuple(self.status.shape))
        fitted = self._evaluate(backend, options, X, low)
        if scalar or self._axis == -1:
            return fitted[..., 0] if scalar else fitted
        with backend.context():
            return backend.xp.moveaxis(fitted, -1, self._axis)

    def _variables(self, x: Any) -> Any:
        return x

    def _values(self) -> Array:
        """The fitted parameters."""
        raise NotImplementedError

    def _evaluate(self, backend: Backend, options: Options, X: Array, low: Array | None) -> Array:
        """The curves at X, of shape (..., N, variables), with their samples last."""
        raise NotImplementedError


def adopted(backend: Backend, options: Options, arrays: tuple[Array, ...]) -> tuple[Array, ...]:
    """A fit's arrays in the library and precision of a prediction."""

    def adopt(array: Array) -> Array:
        is_complex = "complex" in str(array.dtype)
        return backend.asarray(array, backend.floating(options.bits, is_complex))

    return tree_map(adopt, arrays)
