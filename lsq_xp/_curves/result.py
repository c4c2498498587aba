"""What fitted curves share: their predictions, and the errors of those."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

from lsq_xp import _checks
from lsq_xp._backends import backend_for
from lsq_xp._backends.base import Backend
from lsq_xp._batch import Batch
from lsq_xp._curves.abscissa import Kind
from lsq_xp._curves.series import Samples, as_columns, read_variables
from lsq_xp._layout import with_axes
from lsq_xp._lazy import takes_dask
from lsq_xp._problem import (
    Array,
    Options,
    Solution,
    tree_map,
)
from lsq_xp._results import STATIC, Fit, Stats
from lsq_xp._solver.arrays import nonzero, real

# A variance under this many eps of its terms has fewer than two digits left.
CANCELLED = 128


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class SeriesFit(Fit):
    _axis: int = field(metadata=STATIC, repr=False)
    _dated: int = field(metadata=STATIC, repr=False)  # a `Kind`

    @takes_dask("predict_series")
    def predict(self, x: Any) -> Array:
        """Evaluate each fitted curve.

        Parameters
        ----------
        x : array, shape (..., N), or a scalar
            Numbers, dates or durations, as in the fit. Its batch axes broadcast against the fit's,
            so with one axis it serves every series. A masked entry gives NaN.

        Returns
        -------
        array
            Its samples are along the axis that those of y were.
        """
        read, samples, variables, low = read_variables(
            self._variables(x), self._axis, fit=self._values()
        )
        if samples.kind != self._dated:
            given, fitted = (Kind(own).name.lower() for own in (samples.kind, self._dated))
            raise TypeError(f"x holds {given}, and the fit was made to {fitted}. Give it {fitted}.")
        backend, options = read.backend, Options(*read.precision(*variables, "fit"), "primal")
        X = as_columns(read, variables)
        scalar, dtype = X.ndim == 1, backend.floating(options.bits)
        X, low = tree_map(
            lambda a: backend.asarray(with_axes(a, max(a.ndim, 2)), dtype),
            (X, None if low is None else low[..., None]),
        )
        hint = ". To evaluate every curve at the same points, give x one axis"
        _checks.broadcast(hint, x=tuple(X.shape[:-2]), fit=tuple(self.status.shape))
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


@dataclass(frozen=True, repr=False, eq=False)
class CoefficientFit(SeriesFit):
    coef: Array
    rank: Array
    status: Array
    stats: Stats | None

    def _values(self) -> Array:
        return self.coef

    @takes_dask("predict_series")
    def predict_stderr(self, x: Any) -> Array:
        """The standard error of `predict(x)`, for a fit made with ``stats=True``.

        For that of a new observation of weight one, take its `hypot` with ``stats.sigma``.

        Parameters
        ----------
        x : array
            As in `predict`.

        Returns
        -------
        array
            NaN where the covariance is, or is out of range, or its terms cancel to their rounding.
        """
        if self.stats is None:
            raise ValueError("predict_stderr needs a fit that was made with stats=True")
        own = backend_for(coef=self.coef)
        with own.context():
            xp, (cov, uncertain) = own.xp, self._covariance(own, self.stats)
            variances, info = own.diagonal(cov).mT, xp.finfo(cov.dtype)
            underflow = uncertain & (variances < float(info.smallest_normal))
            errors = own.cast(xp.sqrt(xp.where(underflow, math.nan, variances)), cov.dtype)
            # The variance is the sum of the products of the curves that these columns make.
            pairs = own.eye(cov.shape[-1], cov.dtype) * errors, cov / nonzero(own, errors)
        variance, size = 0.0, 0.0
        for j in range(cov.shape[-1]):
            term, others = (self._having(matrix[..., j]).predict(x) for matrix in pairs)
            with (backend := backend_for(term=term)).context():
                variance = variance + real(backend, others * backend.conj(term))
                size = size + backend.xp.abs(term)
        with backend.context():
            lost = variance < CANCELLED * float(info.eps) * size**2
            return backend.xp.sqrt(backend.xp.where(lost, math.nan, variance))

    def _covariance(self, backend: Backend, stats: Stats) -> tuple[Array, Array]:
        """Of the coefficients that `predict` uses, and a row that says which have any error."""
        return stats.cov, stats.stderr[..., None, :] > 0

    def _having(self, coef: Array) -> Self:
        """The same curves, with these in their place."""
        return replace(self, coef=coef)


def fields(batch: Batch, samples: Samples, solution: Solution) -> dict[str, Any]:
    """Those of a `CoefficientFit`."""
    return {
        "coef": batch.vectors(solution.coef),
        "rank": batch.scalars(solution.rank),
        "status": batch.scalars(solution.status),
        "stats": batch.stats(solution.stats, solution.coef.shape[-2]),
        "_axis": samples.axis,
        "_dated": int(samples.kind),
    }
