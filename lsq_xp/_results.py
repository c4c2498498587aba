"""The objects that fits return."""

import contextlib
import json
import math
import sys
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, Self

from array_api_compat import is_array_api_obj

from lsq_xp import _checks, _labels
from lsq_xp._backends import backend_for
from lsq_xp._lazy import is_lazy, takes_dask
from lsq_xp._prediction import predict_linear
from lsq_xp._problem import Array, leaves, tree_map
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

    def _asdict(self) -> dict[str, Any]:
        return {own.name: getattr(self, own.name) for own in fields(self)}  # type: ignore[arg-type]

    def compute(self, **options: Any) -> Self:
        """A result made from Dask arrays, with all its arrays computed in one pass."""
        if not is_lazy(self):
            return self
        found = iter(sys.modules["dask"].compute(*leaves(self), **options))
        return tree_map(lambda _: next(found), self)

    def __repr__(self) -> str:
        values = ((f.name, getattr(self, f.name)) for f in fields(self) if f.repr)  # type: ignore[arg-type]
        lines = [f"{name}={_brief(name, value)}" for name, value in values if value is not None]
        return f"{type(self).__name__}(\n    " + ",\n".join(lines).replace("\n", "\n    ") + ",\n)"


class Fit(Result):
    """A result with a status for each problem."""

    status: Array

    @property
    def ok(self) -> Array:
        """Where `status` is `Status.OK`."""
        if is_lazy(self.status):
            return self.status == OK
        with backend_for(status=self.status).context():
            return self.status == OK


def _brief(name: str, value: Any) -> str:
    if not hasattr(value, "shape"):
        return repr(value)
    summary = f"<{str(value.dtype).rpartition('.')[2]} array of shape {tuple(value.shape)}>"
    if is_lazy(value) or not is_array_api_obj(value):
        return summary
    if not (backend := backend_for(value=value)).concrete(value):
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
class LinearFit(Fit):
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

    @takes_dask("predict_rows")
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
        _labels.check_columns(self, X)
        return predict_linear(X, self.coef, self.intercept, self._many_targets)
