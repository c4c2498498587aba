"""One call to a fit of series, or to its prediction: x and y read, with their samples put last."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from lsq_xp import _checks, _labels
from lsq_xp._backends.base import Backend
from lsq_xp._call import Call
from lsq_xp._curves.abscissa import Kind, in_seconds, split
from lsq_xp._inputs import Arguments
from lsq_xp._layout import with_axes
from lsq_xp._problem import Array
from lsq_xp._status import Status


class Samples(NamedTuple):
    """How the samples came, which a prediction follows."""

    axis: int  # counted from the end
    kind: Kind


def _samples_last(backend: Backend, axis: int, array: Array) -> Array:
    """An array with one axis holds the samples, whatever `axis` is."""
    if axis == -1 or array.ndim < 2:
        return array
    xp = np if isinstance(array, np.ndarray) else backend.xp
    with backend.context():
        return xp.moveaxis(with_axes(array, max(array.ndim, -axis)), axis, -1)


def read_axis(axis: Any, shapes: dict[str, tuple[int, ...]]) -> int:
    """The axis of samples, counted from the end. Each of the arrays must have as many."""
    if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
        raise TypeError(f"axis must be an integer, got {axis!r}")
    axes = max(1, *map(len, shapes.values()))
    if not -axes <= int(axis) < axes:
        raise ValueError(f"axis is {axis}, and the data have {axes} axes")

    def counts(place: int) -> dict[str, int | str]:
        return {
            name: ((1,) * axes + shape)[place if shape[1:] else -1] if shape else "none"
            for name, shape in shapes.items()
        }

    place = int(axis) % axes - axes
    if len(set(counts(place).values())) == 1 and shapes["y"]:
        return place
    listed = ", ".join(f"{name} has {n} in {shapes[name]}" for name, n in counts(place).items())
    suited = (other for other in range(axes) if len(set(counts(other - axes).values())) == 1)
    hint = next((f". Pass axis={other} if they run along that" for other in suited if axes > 1), "")
    raise ValueError(f"the samples along axis {axis} must be as many, but {listed}{hint}")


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
    if "y" in arrays:
        axis = read_axis(axis, {name: tuple(arrays[name].shape) for name in sampled})
    samples = Samples(axis, max(s.kind for s in seconds.values()))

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


def as_columns(arguments: Arguments, variables: dict[str, Array]) -> Array:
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

    deficient = (
        "the data do not determine every parameter, so the answer is one of many; "
        "fit fewer terms, or give more distinct x"
    )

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
        table_axis = 1 if self.samples.axis == -1 else 0
        given = dict(zip(variables, x if isinstance(x, Several) else [x], strict=True))
        _labels.check_samples(table_axis, **given, y=y, weights=weights)
        cores = dict.fromkeys(sampled, 1) | {n: c for n, (_, c) in (parameters or {}).items()}
        _checks.broadcast(**{n: s[: len(s) - cores.get(n, 0)] for n, s in shapes.items()})

        X, axes = as_columns(read, variables), max(map(len, sampled.values()))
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

    def advice(self) -> dict[Status, str]:
        if self.rows == 1 and self.batch:
            return {Status.RANK_DEFICIENT: "each series has one sample; for columns, pass axis=0"}
        return {Status.RANK_DEFICIENT: self.deficient}

    def real(self, name: str) -> Array:
        return self.arguments.convert(name, self.backend.floating(self.options.bits))

    def refuse_complex(self) -> None:
        if self.backend.is_complex(self.options.dtype):
            raise TypeError(f"y must be real, but its dtype is {self.arguments.arrays['y'].dtype}")
