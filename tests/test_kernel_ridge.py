"""`kernel_ridge` against scikit-learn's kernels and a dense solve."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import pairwise_kernels

import lsq_xp as lsq


def dense(K, y, alpha, weights, intercept=True):
    border = np.full((len(K), 1), float(intercept))
    system = np.block([[K + np.diag(alpha / weights), border], [border.T, 1 - border[:1]]])
    solved = np.linalg.solve(system, np.concatenate([y, 0 * y[:1]]))
    return solved[:-1], solved[-1]


def data(rows, columns=3):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns))
    return X, np.sin(X[:, :2]) + 5, rng.uniform(0.5, 2, rows), rng.normal(size=(7, columns))


def test_the_intercept_is_not_penalised(lib):
    fit = lib.fit(lsq.kernel_ridge, np.arange(3.0)[:, None], np.full(3, 100.0))
    assert_allclose(fit.predict(np.array([[1.0], [50]])), 100, rtol=1e-14)


@pytest.mark.parametrize(
    ("kernel", "shape", "settings", "method", "intercept"),
    [
        ("rbf", (600, 3), {}, "dual", True),
        ("laplacian", (40, 3), {"gamma": 0.7}, "dual", False),
        ("linear", (40, 3), {}, "primal", True),
        ("linear", (9, 30), {}, "dual", True),
        ("poly", (900, 3), {"coef0": 2.0}, "primal", True),
        ("polynomial", (900, 3), {"degree": 2, "coef0": 0}, "primal", False),
        ("polynomial", (30, 9), {"degree": 5}, "dual", True),
    ],
    ids=str,
)
def test_each_kernel(lib, kernel, shape, settings, method, intercept):
    X, y, weights, new = data(*shape)
    options = {"kernel": kernel, "alpha": 0.3, "intercept": intercept, **settings}
    holed = np.vstack([X, np.nan * X[:1]]), np.vstack([y, y[:1]])
    fit = lib.fit(lsq.kernel_ridge, *holed, weights=np.append(weights, 0), **options)
    K = pairwise_kernels(np.vstack([X, new]), X, kernel, **settings)
    dual, level = dense(K[:-7], y, 0.3, weights, intercept)
    assert (fit.method, fit.status.tolist()) == (method, [0, 0])
    assert_allclose(fit.dual_coef, np.vstack([dual, [0, 0]]), atol=1e-8)
    assert_allclose(fit.intercept, level, atol=1e-8)
    assert_allclose(fit.predict(new), K[-7:] @ dual + level, atol=1e-8)


def test_precomputed_callable_and_indefinite(lib):
    X, y, weights, new = data(20)
    K = (np.vstack([X, new]) @ X.T - 1) ** 3
    dual, level = dense(K[:-7], y, 1.0, weights)
    for kernel, given, asked in (
        ("precomputed", K[:-7], K[-7:]),
        (lambda a, b: (a @ b.mT - 1) ** 3, X, new),
    ):
        fit = lib.fit(lsq.kernel_ridge, given, y, kernel=kernel, weights=weights)
        assert_array_equal(fit.status, 0)
        assert_allclose(fit.predict(asked), K[-7:] @ dual + level, atol=1e-8)


def test_a_batch_of_settings_with_gaps_and_a_singular_system(lib):
    X, y, _, new = data(12)
    X[1], y[1], y[5, 0] = X[0], y[0], np.nan
    gamma, alpha = np.array([0.5, 2]), np.array([[0.1], [0.0], [np.pi]])
    fit = lib.fit(lsq.kernel_ridge, X, y, gamma=gamma, alpha=alpha, nan_policy="omit")
    assert_array_equal(fit.status[:, 0, 0], [0, 1, 0])
    assert_allclose(fit.predict(X)[1, 1, :, 1], y[:, 1])
    kept = np.arange(12) != 5
    K = pairwise_kernels(np.vstack([X[kept], new]), X[kept], "rbf", gamma=2)
    dual, level = dense(K[:-7], y[kept, 0], np.pi, np.ones(11))
    assert_allclose(fit.predict(new)[2, 1, :, 0], K[-7:] @ dual + level)
    assert_array_equal(lib.fit(lsq.kernel_ridge, X, y).status, [2, 0])


@pytest.mark.parametrize(("dtype", "far"), [("f8", 1e9), ("f4", 1e4)])
@pytest.mark.parametrize("clusters", [1, 2])
def test_far_from_the_origin(lib, dtype, far, clusters):
    X, y, weights, _ = data(30)
    X = (X + far * (-1) ** (np.arange(30)[:, None] % clusters)).astype(dtype)
    K = np.exp(-cdist(X, X, "sqeuclidean") / 3)
    dual, level = dense(K, y, 1.0, weights**0)
    fit = lib.fit(lsq.kernel_ridge, X, y.astype(dtype))
    assert_allclose(fit.predict(X), K @ dual + level, rtol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("rows", [300, 450_000])
def test_centres(lib, rows):
    X, y, weights, new = data(rows)
    centres = X[:10]
    fit = lib.fit(lsq.kernel_ridge, X, y, centers=centres, weights=weights, alpha=2.0)
    whiten = np.linalg.inv(np.linalg.cholesky(pairwise_kernels(centres, metric="rbf"))).T
    features = pairwise_kernels(np.vstack([X, new]), centres, "rbf") @ whiten
    right = lsq.lstsq(features[:-7], y, weights=weights, alpha=2.0, intercept=True)
    assert_allclose(fit.predict(new), right.predict(features[-7:]), rtol=1e-9)


def test_a_count_of_centres_in_flat_memory():
    peaks = []
    for rows in 100_000, 400_000:
        X, y, _, new = data(rows)
        tracemalloc.start()
        fit = lsq.kernel_ridge(X, y[:, 0], centers=100, gamma=0.1, alpha=1e-3)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.25 * peaks[0]
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict(new), np.sin(new[:, 0]) + 5, atol=0.01)
    X, y, _, new = data(30)
    exact, every = (lsq.kernel_ridge(X, y, centers=count).predict(new) for count in (None, 99))
    assert_allclose(every, exact, rtol=1e-9)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (3_000_000, {}, "centers="),
        (4, {"kernel": "cosine"}, "kernel must be one of"),
        (4, {"kernel": "precomputed"}, r"\(..., N, N\)"),
        (4, {"kernel": lambda a, b: 1.0}, "kernel must map"),
        (4, {"gamma": -1}, "gamma must be"),
        (4, {"centers": np.ones((3, 5))}, "centers must be"),
    ],
)
def test_wrong_calls(rows, options, message):
    with pytest.raises(ValueError, match=message):
        lsq.kernel_ridge(np.ones((rows, 2)), np.ones(rows), **options)


@pytest.mark.parametrize("options", [{}, {"centers": 30}, {"centers": 30, "alpha": 0}], ids=str)
def test_float32_predictions_survive_huge_dual_coefficients(options):
    X = np.linspace(0, 6, 400, dtype="f4")[:, None]
    y = (np.sin(X[:, 0]) + 0.1 * np.random.default_rng(0).normal(size=400)).astype("f4")
    fit = lsq.kernel_ridge(X, y, **{"alpha": 1e-6} | options)
    assert (fit.dual_coef.dtype, fit.predict(X).dtype) == (y.dtype, y.dtype)
    assert 0.09 < np.std(fit.predict(X) - y) < 0.1


@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "linear"])
def test_no_rows_predict_nan(kernel):
    with pytest.warns(lsq.FitWarning, match="NO_DATA"):
        fit = lsq.kernel_ridge(np.ones((0, 2)), np.ones(0), kernel=kernel, intercept=False)
    assert_array_equal(fit.predict(np.ones((3, 2))), [np.nan] * 3)
