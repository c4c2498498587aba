"""A piece of a batch as the iteration sees it: a model, its data and its bounds.

Here series are (B, N), and parameters (P, B, 1), so that each arrives at the model as (B, 1).
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array, Options, Problem, tree_map
from lsq_xp._solver.arrays import plain_norm
from lsq_xp._solver.design import Design

Variables = tuple[Array, ...]

# A step leaves this share of the way to a bound, until only the second share of it is left.
LEFT, NEAR = 0.2, 0.01


class Model(NamedTuple):
    """Functions of x and of parameters with any leading axes. `slopes` also gets the values."""

    values: Callable[[Variables, Array], Array]
    slopes: Callable[[Variables, Array, Array], Array] | None  # or else differences are taken
    eps: float  # of the values


class Data(NamedTuple):
    """A batch along P, with the four axes of a `Problem`."""

    y: Array
    X: Array  # a column for each variable
    weights: Array | None
    start: Array  # (B, 1, P, 1), as are the bounds
    lower: Array | None
    upper: Array | None


def inward(backend: Backend, array: Array) -> Array:
    """From (B, 1, P, 1) to (P, B, 1)."""
    return backend.xp.permute_dims(array[:, 0, ...], (1, 0, 2))


def outward(backend: Backend, array: Array) -> Array:
    """From (P, B, n) to (B, 1, P, n)."""
    return backend.xp.permute_dims(array, (1, 0, 2))[:, None, ...]


def automatic_slopes(
    backend: Backend,
    values: Callable[[Variables, Array], Array],
    x: Variables,
    params: Array,
    _: Array,
) -> Array:
    """A problem's values depend on its own parameters alone, so one pass serves a batch."""
    own = unstacked(params)  # kept apart, so that a derivative passes through just one

    def along(j: int, moved: Array) -> Array:
        return values(x, [*own[:j], moved, *own[j + 1 :]])

    return backend.xp.stack([backend.slope(partial(along, j), p) for j, p in enumerate(own)])


def unstacked(params: Array) -> list[Array]:
    return params if isinstance(params, list) else [params[j, ...] for j in range(params.shape[0])]


class Curve:
    def __init__(self, backend: Backend, options: Options, model: Model, data: Data) -> None:
        self.backend, self.xp, self.options, self.model = backend, backend.xp, options, model
        xp, dtype = backend.xp, options.dtype
        design = Design(backend, options, Problem(data.X, data.y, data.weights), options.bits)
        self.design, X = design, backend.cast(data.X, dtype)
        self.usable = None if design.usable is None else design.usable[:, 0, :, 0]
        self.roots = None if design.weights is None else design.roots[:, 0, :, 0]
        self.y = design.present(data.y)[:, 0, :, 0]
        self.spoilt = None
        if not backend.certainly(finite := xp.isfinite(X)):  # the model sees only finite x
            bad = ~xp.all(finite, axis=-1)[:, 0, :]
            self.spoilt = xp.any(
                bad if self.usable is None else bad & self.usable, axis=-1, keepdims=True
            )
            other = xp.max(xp.where(finite, X, -xp.inf), axis=-2, keepdims=True)
            X = xp.where(finite, X, backend.constant(xp.where(other > -xp.inf, other, 1.0)))
        series = slice(None) if X.shape[0] > 1 else 0  # a shared x has one axis, as in SciPy
        self.x = tuple(X[series, 0, :, j] for j in range(X.shape[-1]))
        self.start, self.lower, self.upper = tree_map(partial(inward, backend), data[3:])
        self.size = self.norm(self.weighted(self.y))

    def weighted(self, values: Array) -> Array:
        if self.usable is not None:
            values = self.xp.where(self.usable, values, 0.0)
        return values if self.roots is None else values * self.roots

    def values(self, params: Array) -> Array:
        return self.model.values(self.x, params)

    def residual(self, values: Array) -> Array:
        return self.weighted(self.y - values)

    def norm(self, values: Array) -> Array:
        """Along the samples."""
        return plain_norm(self.backend, values, -1)

    def approached(self, params: Array, wanted: Array) -> Array:
        """Within the bounds, and short of one that is still far: a model is often flat on it."""
        if self.lower is None:
            return wanted
        xp, limits = self.xp, []
        for bound in self.lower, self.upper:
            finite = xp.isfinite(bound)
            gap, first = (xp.where(finite, own - bound, 0.0) for own in (params, self.start))
            limits.append(
                xp.where(
                    (first != 0) & (xp.abs(gap) > NEAR * xp.abs(first)), bound + LEFT * gap, bound
                )
            )
        return xp.minimum(xp.maximum(wanted, limits[0]), limits[1])

    def clipped(self, params: Array) -> Array:
        if self.lower is None:
            return params
        return self.xp.minimum(self.xp.maximum(params, self.lower), self.upper)
