"""scikit-learn estimators, with its parameter names, defaults and fitted attributes.

Arrays of JAX, PyTorch and CuPy stay on their device. As in scikit-learn, NaN and infinity are
refused, and dependent columns give the answer of least norm without a warning.
"""

import numbers
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from array_api_compat import array_namespace
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.model_selection import check_cv
from sklearn.utils.validation import check_is_fitted, validate_data

import lsq_xp as lsq
from lsq_xp import _checks
from lsq_xp._backends import backend_for, is_device_array
from lsq_xp._inputs import Arguments
from lsq_xp._prediction import predict_linear
from lsq_xp._problem import Array

__all__ = ["KernelRidge", "LinearRegression", "Ridge", "RidgeCV"]

FLOATS = [np.float64, np.float32]


class _Regressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    # Parameters of scikit-learn's that are supported only at these values.
    _only: ClassVar[dict[str, tuple[Any, ...]]] = {}

    def _read(
        self, X: Any, y: Any, weights: Any, *, reset: bool = True
    ) -> tuple[Array, Array, Array]:
        for name, allowed in self._only.items():
            if (value := getattr(self, name)) not in allowed:
                listed = " or ".join(map(repr, allowed))
                raise ValueError(
                    f"{name}={value!r} is not supported by lsq_xp: it must be {listed}"
                )
        _refuse_masks(X=X, y=y, sample_weight=weights)
        if is_device_array(X) or is_device_array(y):
            X, y = validate_data(self, X, y, skip_check_array=True, reset=reset)
            y = (
                y
                if is_device_array(y)
                else np.asarray(y, np.float32 if "32" in str(X.dtype) else None)
            )
        else:  # the fit itself finds NaN, which saves a pass
            X, y = validate_data(
                self, X, y, dtype=FLOATS, multi_output=True, y_numeric=True, reset=reset,
                ensure_all_finite=False,
            )  # fmt: skip
            y = y.astype(X.dtype, copy=False)
        if X.ndim != 2 or y.ndim not in (1, 2):
            raise ValueError(f"X must have two axes and y one or two, got {X.shape} and {y.shape}")
        if isinstance(weights, numbers.Number):
            weights = np.full(X.shape[0], weights)
        weights = Arguments(sample_weight=weights).arrays["sample_weight"]
        if weights is not None and tuple(weights.shape) != (X.shape[0],):
            raise ValueError(f"sample_weight must have shape ({X.shape[0]},), got {weights.shape}")
        return X, y, weights

    def _rows(self, X: Any) -> Array:
        check_is_fitted(self)
        _refuse_masks(X=X)
        return validate_data(
            self, X, dtype=FLOATS, reset=False, skip_check_array=is_device_array(X)
        )


def _refuse_masks(**arrays: Any) -> None:
    for name, array in arrays.items():
        if isinstance(array, np.ma.MaskedArray) and np.ma.is_masked(array):
            raise ValueError(f"{name} has masked entries. Drop those rows, or use lsq_xp.lstsq.")


def _checked(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    fit = _checks.quietly(function, *args, **options)
    backend = backend_for(status=fit.status)
    failures = _checks.count_failures(backend, fit.status)
    if lsq.Status.INVALID_DATA in failures:
        named = zip("Xy", args, map(array_namespace, args[:2]), strict=False)
        with backend.context():
            bad = [name for name, array, xp in named if not xp.all(xp.isfinite(array))]
        if not bad:
            raise ValueError(
                "The input or sample_weight contains NaN or infinity, or the answer is too large "
                "for its dtype"
            )
        raise ValueError(
            f"Input {' and '.join(bad)} contains NaN or infinity. Impute or drop those rows, or "
            "call lsq_xp's own functions with nan_policy='omit'."
        )
    if lsq.Status.NO_DATA in failures:
        raise ValueError("sample_weight must hold a weight that is not zero")
    return fit


def _each_target(solve: Callable[..., Any], y: Array, alpha: Any, *names: str) -> list[Array]:
    """These fields of a fit, with targets last. An `alpha` for each target makes them a batch."""
    alpha = alpha if is_device_array(alpha) or np.isscalar(alpha) else np.asarray(alpha)
    if np.ndim(alpha) == 0 or tuple(np.shape(alpha)) == (1,):
        fit = solve(y, alpha if np.ndim(alpha) == 0 else alpha[0])
        return [fit, *(getattr(fit, name) for name in names)]
    if y.ndim != 2 or tuple(np.shape(alpha)) != (y.shape[1],):
        raise ValueError(f"alpha must be one number, or one for each target, got {np.shape(alpha)}")
    fit = solve(y.mT[..., None], alpha)
    fields = (getattr(fit, name)[..., 0] for name in names)
    return [fit, *(own.mT if own.ndim == 2 else own for own in fields)]


class _Linear(_Regressor):
    fit_intercept: bool
    coef_: Array
    intercept_: Array

    def _keep(self, coef: Array, intercept: Array, *, flat: bool) -> Self:
        """`flat` drops the axis of a single target, as scikit-learn's ridge models do."""
        if coef.ndim == 2:
            coef = coef[:, 0] if flat and coef.shape[1] == 1 else coef.mT
        self.coef_, self.intercept_ = coef, intercept[()] if self.fit_intercept else 0.0
        return self

    def predict(self, X: Any) -> Array:
        """Evaluate ``X @ coef_.T + intercept_``."""
        X, many = self._rows(X), self.coef_.ndim == 2
        level = self.intercept_ if np.ndim(self.intercept_) == 0 or many else self.intercept_[0]
        level = level if is_device_array(level) else np.broadcast_to(level, self.coef_.shape[:-1])
        return predict_linear(X, self.coef_.mT if many else self.coef_, level, many)


class _Penalised(_Linear):
    alpha: Any = 0.0

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit these rows, and forget any that `partial_fit` has seen."""
        X, y, weights = self._read(X, y, sample_weight)
        self.__dict__.pop("summary_", None)

        def solve(y: Array, alpha: Any) -> lsq.LinearFit:
            return _checked(
                lsq.lstsq, X, y, alpha=alpha, weights=weights, intercept=self.fit_intercept
            )

        return self._fitted(*_each_target(solve, y, self.alpha, "coef", "intercept"))

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add rows. The result is that of `fit` on all the rows that this method has been given.

        `fit` keeps nothing of its rows, so a first call after it starts afresh.
        """
        earlier = getattr(self, "summary_", 0)
        X, y, weights = self._read(X, y, sample_weight, reset=not hasattr(self, "coef_"))
        totals = []

        def solve(y: Array, alpha: Any) -> lsq.LinearFit:
            totals.append(earlier + lsq.summarize(X, y, weights=weights))
            return _checked(totals[0].solve, alpha=alpha, intercept=self.fit_intercept)

        self._fitted(*_each_target(solve, y, self.alpha, "coef", "intercept"))
        self.summary_ = totals[0]  # only now, so that a refused chunk leaves no trace
        return self

    def _fitted(self, fit: lsq.LinearFit, coef: Array, intercept: Array) -> Self:
        raise NotImplementedError


class LinearRegression(_Penalised):
    """Ordinary least squares. `copy_X`, `tol` and `n_jobs` have no effect."""

    _only: ClassVar = {"positive": (False,)}

    def __init__(
        self, *, fit_intercept: bool = True, copy_X: bool = True, tol: float = 1e-6,
        n_jobs: int | None = None, positive: bool = False,
    ) -> None:  # fmt: skip
        self.fit_intercept, self.copy_X, self.tol = fit_intercept, copy_X, tol
        self.n_jobs, self.positive = n_jobs, positive

    def _fitted(self, fit: lsq.LinearFit, coef: Array, intercept: Array) -> Self:
        self.rank_ = int(fit.rank[(0,) * fit.rank.ndim])
        return self._keep(coef, intercept, flat=False)


class Ridge(_Penalised):
    """Ridge regression, always by a direct solve. `copy_X`, `tol`, `max_iter` and `random_state`
    have no effect."""

    _only: ClassVar = {"positive": (False,), "solver": ("auto", "cholesky", "svd")}

    def __init__(
        self, alpha: Any = 1.0, *, fit_intercept: bool = True, copy_X: bool = True,
        max_iter: int | None = None, tol: float = 1e-4, solver: str = "auto",
        positive: bool = False, random_state: Any = None,
    ) -> None:  # fmt: skip
        self.alpha, self.fit_intercept, self.copy_X = alpha, fit_intercept, copy_X
        self.max_iter, self.tol, self.solver = max_iter, tol, solver
        self.positive, self.random_state = positive, random_state

    def _fitted(self, fit: lsq.LinearFit, coef: Array, intercept: Array) -> Self:
        self.n_iter_, self.solver_ = 1, "cholesky"
        return self._keep(coef, intercept, flat=True)


class RidgeCV(_Linear):
    """Ridge regression with alpha chosen by leave-one-out error, or with `cv` by the mean R² of its
    splits. `gcv_mode` has no effect."""

    _only: ClassVar = {"scoring": (None,), "store_cv_results": (False,)}

    def __init__(
        self, alphas: Any = (0.1, 1.0, 10.0), *, fit_intercept: bool = True, scoring: Any = None,
        cv: Any = None, gcv_mode: str | None = None, store_cv_results: bool = False,
        alpha_per_target: bool = False,
    ) -> None:  # fmt: skip
        self.alphas, self.fit_intercept, self.scoring, self.cv = alphas, fit_intercept, scoring, cv
        self.gcv_mode, self.store_cv_results = gcv_mode, store_cv_results
        self.alpha_per_target = alpha_per_target

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Choose alpha, and fit all the rows with it."""
        X, y, weights = self._read(X, y, sample_weight)
        alphas = self.alphas if is_device_array(self.alphas) else np.atleast_1d(self.alphas)
        options = {"weights": weights, "intercept": self.fit_intercept}
        if self.cv is not None:
            if self.alpha_per_target:
                raise ValueError(
                    "alpha_per_target=True is not supported with cv, as in scikit-learn"
                )
            scores = np.mean(
                [
                    self._scores(X, y, weights, alphas, *own)
                    for own in check_cv(self.cv).split(X, y)
                ],
                axis=0,
            )
            self.alpha_, self.best_score_ = float(alphas[int(scores.argmax())]), float(scores.max())
            fit = _checked(lsq.lstsq, X, y, alpha=self.alpha_, **options)
            return self._keep(fit.coef, fit.intercept, flat=True)

        each = self.alpha_per_target and y.ndim == 2 and y.shape[1] > 1
        if X.shape[0] < 2:
            raise ValueError("leave-one-out needs two rows or more, got 1 sample")
        fit = _checked(lsq.ridge_cv, X, y, alphas, alpha_per_target=each, **options)
        backend = backend_for(X=fit.coef)
        xp, errors = backend.xp, fit.cv_error
        with backend.context():
            errors = errors if each or y.ndim == 1 else xp.mean(errors, axis=1)
            best = -xp.min(errors, axis=0) * (
                1.0 if weights is None else float(weights.sum()) / X.shape[0]
            )
        self.alpha_, self.best_score_ = (
            (fit.alpha, best) if each else (float(fit.alpha), float(best))
        )
        if self.alpha_per_target and y.ndim == 2 and not each:
            self.best_score_ = best[None]
        return self._keep(fit.coef, fit.intercept, flat=True)

    def _scores(
        self, X: Array, y: Array, weights: Array, alphas: Any, train: Any, test: Any
    ) -> list[float]:
        """The R² of each alpha on one split, as a mean over the targets."""
        read = Arguments(X=X, y=y, weights=np.ones(X.shape[0]) if weights is None else weights)
        backend, xp, dtype = read.backend, read.backend.xp, read.precision("X", "y")[0]
        X, y, weights = (
            backend.to_device(read.convert(name, dtype), dtype) for name in read.arrays
        )

        def rows(array: Array, which: Any) -> Array:
            return xp.take(array, backend.indices(np.asarray(which)), axis=0)

        with backend.context():
            y = xp.reshape(y, (X.shape[0], -1))
            options = {
                "alpha": alphas,
                "weights": rows(weights, train),
                "intercept": self.fit_intercept,
            }
            fit = _checked(lsq.lstsq, rows(X, train), rows(y, train), **options)
            y, weights = rows(y, test), rows(weights, test)[:, None]
            missed = xp.sum(weights * (fit.predict(rows(X, test)) - y) ** 2, axis=-2)
            total = xp.sum(
                weights * (y - xp.sum(weights * y, axis=0) / xp.sum(weights)) ** 2, axis=0
            )
            return backend.listed(xp.mean(xp.where(total > 0, 1 - missed / total, 0.0), axis=-1))


class KernelRidge(_Regressor):
    """Kernel ridge regression. As in scikit-learn it has no intercept, and a callable kernel takes
    one pair of rows."""

    def __init__(
        self, alpha: Any = 1, *, kernel: Any = "linear", gamma: float | None = None,
        degree: float = 3, coef0: float = 1, kernel_params: dict[str, Any] | None = None,
    ) -> None:  # fmt: skip
        self.alpha, self.kernel, self.gamma, self.degree = alpha, kernel, gamma, degree
        self.coef0, self.kernel_params = coef0, kernel_params

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit these rows."""
        X, y, weights = self._read(X, y, sample_weight)
        kernel = self.kernel
        if callable(kernel):
            kernel = partial(pairwise_kernels, metric=kernel, **self.kernel_params or {})
        settings = {
            "kernel": kernel,
            "gamma": self.gamma,
            "degree": self.degree,
            "coef0": self.coef0,
        }

        def solve(y: Array, alpha: Any) -> lsq.KernelFit:
            return _checked(
                lsq.kernel_ridge, X, y, alpha=alpha, weights=weights, intercept=False, **settings
            )

        self._fit, self.dual_coef_ = _each_target(solve, y, self.alpha, "dual_coef")
        self.X_fit_ = X
        return self

    def predict(self, X: Any) -> Array:
        """Evaluate the fitted function."""
        X = self._rows(X)
        fitted = self._fit.predict(X)
        return fitted[..., 0].mT if fitted.ndim == 3 else fitted

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags
