"""The objects that fits return."""

import contextlib
import json
import math
import sys
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, Self

from array_api_compat import is_array_api_obj

from lsq_xp import _checks
from lsq_xp._backends import backend_for
from lsq_xp._backends.base import Backend
from lsq_xp._inputs import Arguments
from lsq_xp._layout import Layout, with_axes
from lsq_xp._problem import Array, Problem
from lsq_xp._status import OK, Status

STATIC = {"static": True}  # JAX keeps such a field out of the leaves
# An array with more elements than this prints as its shape.
SHOWN = 12


@cache
def _register(kind: type) -> None:
    with contextlib.suppress(ValueError):  # another thread got there first
        jax = sys.modules["jax"]
        jax.tree_util.register_dataclass(kind)
        jax.export.register_pytree_node_serialization(
            kind,
            serialized_name=f"lsq_xp.{kind.__name__}",
            serialize_auxdata=lambda static: json.dumps(static).encode(),
            deserialize_auxdata=lambda text: tuple(json.loads(text)),
        )


class Result:
    """Makes a frozen dataclass print briefly, and a pytree in any program that has loaded JAX."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if hasattr(sys.modules.get("jax"), "export"):
            _register(cls)  # type: ignore[arg-type]
        return super().__new__(cls)

    def __repr__(self) -> str:
        values = ((f.name, getattr(self, f.name)) for f in fields(self) if f.repr)  # type: ignore[arg-type]
        lines = [f"{name}={_brief(name, value)}" for name, value in values if value is not None]
        return f"{type(self).__name__}(\n    " + ",\n".join(lines).replace("\n", "\n    ") + ",\n)"


def _brief(name: str, value: Any) -> str:
    if not hasattr(value, "shape"):
        return repr(value)
    backend = backend_for(value=value)
    summary = f"<{str(value.dtype).rpartition('.')[2]} array of shape {tuple(value.shape)}>"
    if not is_array_api_obj(value) or not backend.concrete(value):
        return summary
    size = math.prod(value.shape)
    if name == "status" and size:
        counts = _checks.count_failures(backend, value)
        counts = {Status.OK: size - sum(counts.values()), **counts}
        named = [
            f"{n:,} {kind.name}" if value.shape else kind.name for kind, n in counts.items() if n
        ]
        return named[0] if not value.shape else f"<{', '.join(named)}>"
    if size > SHOWN or len(value.shape) > 1 or not size:
        return summary
    number = complex if backend.is_complex(value.dtype) else float
    with backend.context():
        flat = backend.xp.reshape(backend.constant(value), (-1,))
        text = ", ".join(f"{number(flat[i]):.6g}" for i in range(size))
    return f"[{text}]" if value.shape else text


@dataclass(frozen=True, repr=False, eq=False)
class Stats(Result):
    """The statistics of a fit, as statsmodels' WLS defines them.

    With K targets, each array has a last axis of length K. What the data cannot determine is NaN.

    Attributes
    ----------
    rss : array, shape (...)
        The weighted sum of squared residuals, without the penalty.
    dof : array, shape (...)
        Usable rows, less the rank and the intercept. With a penalty the trace of the hat matrix
        stands for the rank.
    sigma : array, shape (...)
        ``sqrt(rss / dof)``.
    r2 : array, shape (...)
        About the weighted mean of y if the model can fit a constant exactly, otherwise about zero.
    cov : array, shape (..., M, M)
        The covariance of the coefficients. With a penalty it is the ridge sandwich.
    stderr : array, shape (..., M)
        The root of the diagonal of `cov`.
    intercept_stderr : array, shape (...), or None
        Given when there is an intercept.
    """

    rss: Array
    dof: Array
    sigma: Array
    r2: Array
    cov: Array
    stderr: Array
    intercept_stderr: Array | None


@dataclass(frozen=True, repr=False, eq=False)
class LinearFit(Result):
    """The result of `lstsq`. With K targets, each array has a last axis of length K.

    Attributes
    ----------
    coef : array, shape (..., M)
    intercept : array, shape (...)
        Zero if none was fitted.
    rank : array, shape (...)
        Of the scaled design, after centring if there is an intercept. A penalty's rows count.
    status : array, shape (...)
        The `Status` of each problem, as integers.
    stats : Stats or None
    method : {"primal", "dual"}
        The form that was planned or forced.
    """

    coef: Array
    intercept: Array
    rank: Array
    status: Array
    stats: Stats | None
    method: str = field(metadata=STATIC)
    _many_targets: bool = field(metadata=STATIC, repr=False)

    @property
    def ok(self) -> Array:
        """Where `status` is `Status.OK`."""
        return self.status == OK

    def predict(self, X: Any) -> Array:
        """Evaluate ``X @ coef + intercept``.

        Parameters
        ----------
        X : array, shape (..., N, M)
            Its batch axes broadcast against the fit's. A row with a masked entry gives NaN.

        Returns
        -------
        array, shape (..., N) or (..., N, K)
        """
        arguments = Arguments(X=X, coef=self.coef, intercept=self.intercept)
        arguments.mask_with_nan("X")
        dtype, _ = arguments.precision("X", "coef")
        X, coef, intercept = (arguments.convert(name, dtype) for name in arguments.arrays)
        _checks.matrix("X", tuple(X.shape))
        axis = -2 if self._many_targets else -1
        if X.shape[-1] != coef.shape[axis]:
            raise ValueError(
                f"X must have the {coef.shape[axis]} columns that were fitted, "
                f"got shape {tuple(X.shape)}"
            )
        _checks.broadcast(X=tuple(X.shape[:-2]), coef=tuple(coef.shape[:axis]))
        # With an axis for them, the rows count as a batch axis, and keep their sharding.
        many, rows = self._many_targets, (..., None, *(slice(None),) * -axis)
        core = 1, -axis, -axis - 1
        return arguments.backend.run(
            _predict, (dtype, many), core, X, coef[rows], intercept[rows[:-1]]
        )


def _predict(
    backend: Backend, dtype: Any, many: bool, X: Array, coef: Array, intercept: Array
) -> Array:
    if not many:
        coef, intercept = coef[..., None], intercept[..., None]
    coef = coef[..., 0, :, :]
    axes = max(X.ndim, coef.ndim)
    X, coef = (with_axes(backend.cast(array, dtype), axes) for array in (X, coef))
    layout = Layout(backend.xp, Problem(X, coef), separate=False)
    fitted = layout.unfold(backend.multiply(layout.fold(X), layout.fold(coef))) + intercept
    return fitted if many else fitted[..., 0]
