"""The fits built on the core, through each interface, beside the peer that users have today."""

import tracemalloc
import warnings
from functools import lru_cache, partial

import himalaya.ridge
import jax
import numpy as np
import pytest
import torch
import xarray
from sklearn import kernel_ridge, linear_model, model_selection

import lsq_xp as lsq

jax.config.update("jax_enable_x64", True)
pytestmark = pytest.mark.filterwarnings("ignore::lsq_xp.FitWarning")
ALPHAS = np.logspace(-3, 5, 20)


def polynomials(count, points, degree, gaps=0.0):
    rng = np.random.default_rng(0)
    x, y = np.linspace(0, 10, points), rng.normal(size=(points, count) if count else points)
    y[rng.random(y.shape) < gaps] = np.nan
    policy = "omit" if gaps else "propagate"

    def peer():
        if not gaps:
            return np.polyfit(x, y, degree)[::-1].T
        cube = xarray.DataArray(y, {"x": x}, ("x", "series"))
        return cube.polyfit("x", degree).polyfit_coefficients.values[::-1].T

    return (x, y), lambda *a: lsq.polynomial_fit(*a, degree, nan_policy=policy, axis=0).coef, peer


def regression(rows, columns, targets):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns)) + 0.5 * rng.normal(size=(rows, 1))
    signal = X @ rng.normal(size=(columns, targets)) / columns**0.5
    return X, signal + rng.normal(size=(rows, targets))


def cross_validated(rows, columns, targets, cv=None):
    X, y = regression(rows, columns, targets)

    def ours(X, y):
        return lsq.ridge_cv(X, y, ALPHAS, cv=cv, alpha_per_target=bool(cv), intercept=True).coef

    def peer():
        if cv is None:
            return linear_model.RidgeCV(ALPHAS).fit(X, y).coef_.T
        model = himalaya.ridge.RidgeCV(ALPHAS, fit_intercept=True, cv=model_selection.KFold(cv))
        with warnings.catch_warnings(action="ignore"):
            return model.fit(X, y).coef_

    return (X, y), ours, peer


def kernels(rows, columns):
    X, y = regression(rows, columns, 1)

    def ours(X, y):
        return lsq.kernel_ridge(X, y, intercept=False).dual_coef

    return (X, y), ours, lambda: kernel_ridge.KernelRidge(kernel="rbf").fit(X, y).dual_coef_


JOBS = {
    "gappy-50000x120": partial(polynomials, 50_000, 120, 3, 0.2),
    "gappy-20000x400": partial(polynomials, 20_000, 400, 2, 0.3),
    "complete-200000x120": partial(polynomials, 200_000, 120, 3),
    "long-5000000": partial(polynomials, 0, 5_000_000, 5),
    "loo-20000x300x50": partial(cross_validated, 20_000, 300, 50),
    "loo-1000x10000x200": partial(cross_validated, 1_000, 10_000, 200),
    "5-fold-20000x300x50": partial(cross_validated, 20_000, 300, 50, 5),
    "rbf-5000x10": partial(kernels, 5_000, 10),
}


@lru_cache(1)
def prepared(job):
    arrays, ours, peer = JOBS[job]()
    return arrays, ours, peer, ours(*arrays)


def through(name, arrays, ours, peer):
    if name == "jit":
        function, arrays = jax.jit(ours), jax.device_put(arrays)
        jax.block_until_ready(function(*arrays))
        return lambda: jax.block_until_ready(function(*arrays))
    convert = torch.from_numpy if name == "torch" else np.asarray
    return peer if name == "peer" else partial(ours, *map(convert, arrays))


@pytest.mark.parametrize("name", ["numpy", "torch", "jit", "peer"])
@pytest.mark.parametrize("job", JOBS, scope="module")
def test_model(race, job, name):
    *parts, right = prepared(job)
    found = np.from_dlpack(race("models, ms", job, name, through(name, *parts)))
    # himalaya scores folds a little differently, and so gives a few targets the next alpha.
    error = np.median(abs(found - right)) if "fold" in job else abs(found - right).max()
    assert error < 1e-7 * abs(right).max()


@pytest.mark.parametrize("name", ["ours", "peer"])
def test_kernel_memory(record, name):
    call = through(name, *prepared("rbf-5000x10")[:3])
    tracemalloc.start()
    assert np.isfinite(call()).all()
    record("peak memory, MB", "rbf-5000x10", name, tracemalloc.get_traced_memory()[1] / 1e6)
    tracemalloc.stop()
