"""Calling the caller's model and Jacobian, and checking what they return."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from lsq_xp._backends.base import Backend
from lsq_xp._nonlinear import differences
from lsq_xp._nonlinear.curve import Curve, Data, Model, Variables, unstacked
from lsq_xp._problem import Array, Options, tree_map

# The problems on which a model is tried, to see whether it computes in float32.
TRIED = 4


def _shaped(
    backend: Backend, options: Options, name: str, found: Any, shape: tuple[int, ...]
) -> Array:
    if isinstance(found, int | float):
        return backend.full(shape, found, options.dtype)
    if hasattr(found, "dtype") and (found.dtype == options.dtype and found.shape == shape):
        return found
    own = tuple(getattr(found, "shape", ()))
    fits = len(own) <= len(shape) and all(
        a in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False)
    )
    if not (hasattr(found, "dtype") and fits) or backend.is_complex(found.dtype):
        raise ValueError(
            f"{name} must return real values that broadcast to {shape}, given x of (..., N) and "
            f"parameters of (..., 1), but returned {getattr(found, 'dtype', type(found).__name__)} "
            f"of shape {own}"
        )
    return backend.xp.broadcast_to(backend.cast(found, options.dtype), shape)


def model_values(
    backend: Backend, options: Options, model: Callable[..., Array], several: bool, x: Variables,
    params: Array,
) -> Array:  # fmt: skip
    own = unstacked(params)
    shape = np.broadcast_shapes(x[0].shape, own[0].shape)
    return _shaped(backend, options, "model", model(x if several else x[0], *own), shape)


def given_slopes(
    backend: Backend, options: Options, jac: Callable[..., Any], several: bool, x: Variables,
    params: Array, _: Array,
) -> Array:  # fmt: skip
    xp, own = backend.xp, unstacked(params)
    found, shape = jac(x if several else x[0], *own), np.broadcast_shapes(x[0].shape, own[0].shape)
    if not isinstance(found, list | tuple):
        return xp.moveaxis(_shaped(backend, options, "jac", found, (*shape, len(own))), -1, 0)
    if len(found) != len(own):
        raise ValueError(f"jac must return {len(own)} derivatives, but returned {len(found)}")
    return xp.stack([_shaped(backend, options, "jac", column, shape) for column in found])


def refuse_mixing(
    backend: Backend, values: Callable[[Variables, Array], Array], x: Variables, params: Array
) -> None:
    """The second of a few series must have the same values alone."""
    xp, together = backend.xp, values(x, params)[1:2, ...]
    with contextlib.suppress(IndexError):
        alone = values(tuple(own[1:2, ...] for own in x), params[:, 1:2, ...])
        differs = xp.any(xp.abs(alone - together) > 1e-3 * xp.max(xp.abs(together)))
        if not (backend.concrete(differs) and differs):
            return
    raise ValueError(
        "x has batch axes, and model mixes its series, as x[0] does. Index samples as "
        "x[..., :1], and pass several variables as a tuple of arrays."
    )


def tried(backend: Backend, options: Options, model: Model, data: Data) -> tuple[Model, bool]:
    """Try a model on a few problems: for its precision, and for what it closes over."""
    own = tree_map(lambda a: a[: min(TRIED, a.shape[0]), ...], data)
    few = Curve(backend, options, model, own)
    values = few.values(few.start)
    if data.X.shape[0] > 1:
        start = backend.xp.broadcast_to(few.start, (few.start.shape[0], own.X.shape[0], 1))
        refuse_mixing(backend, model.values, few.x, start)
    if options.bits == 64:
        model = model._replace(eps=differences.model_eps(few))
    return model, backend.differentiates((values,))
