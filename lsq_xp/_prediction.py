"""Checking the rows of a prediction, and multiplying them by coefficients."""

from typing import Any

from lsq_xp import _checks
from lsq_xp._backends.base import Backend
from lsq_xp._inputs import Arguments
from lsq_xp._layout import Layout, with_axes
from lsq_xp._problem import Array, Options


def read_rows(
    X: Any, columns: int, coef: Array, many: bool, **others: Array | None
) -> tuple[Backend, Options, list[Array]]:
    """Check the X of a prediction. Return it, `coef` and the others in one library and dtype."""
    _checks.given(X=X)
    arguments = Arguments(X=X, coef=coef, **others)
    arguments.mask_with_nan("X")
    options = Options(*arguments.precision("X", "coef"), "primal")
    arrays = [arguments.convert(name, options.dtype) for name in arguments.arrays]
    shape = tuple(arrays[0].shape)
    _checks.matrix("X", shape)
    if shape[-1] != columns:
        raise ValueError(f"X must have the {columns} columns that were fitted, got shape {shape}")
    _checks.broadcast(X=shape[:-2], coef=tuple(coef.shape[: -1 - many]))
    return arguments.backend, options, arrays


def predict_linear(X: Any, coef: Array, intercept: Array | None, many: bool) -> Array:
    backend, options, (X, coef, intercept) = read_rows(
        X, coef.shape[-1 - many], coef, many, intercept=intercept
    )
    # With an axis for them, the rows count as a batch axis, and keep their sharding.
    rows, core = (..., None, *(slice(None),) * (1 + many)), (1, 1 + many, int(many))
    level = None if intercept is None else intercept[rows[:-1]]
    return backend.run(_predict, (options, many), core, X, coef[rows], level)


def _predict(
    backend: Backend, options: Options, many: bool, X: Array, coef: Array, level: Array | None
) -> Array:
    fitted = product(backend, options.dtype, X, (coef if many else coef[..., None])[..., 0, :, :])
    fitted = fitted if many else fitted[..., 0]
    return fitted if level is None else fitted + level


def product(backend: Backend, dtype: Any, X: Array, coef: Array) -> Array:
    """`X @ coef`, as one product wherever X is shared."""
    axes = max(X.ndim, coef.ndim)
    X, coef = (with_axes(backend.cast(array, dtype), axes) for array in (X, coef))
    layout = Layout(backend.xp, (X, coef), separate=False)
    return layout.unfold(backend.multiply(layout.fold(X), layout.fold(coef)))
