"""Statistics, against statsmodels and the formulas written out."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

from tests import oracle

# One problem, a batch for the fused kernel, and a problem for the sweep.
PATHS = pytest.mark.parametrize(("batch", "rows"), [(1, 15), (300, 15), (1, 90_001)])


@PATHS
@pytest.mark.parametrize("constant", ["none", "intercept", "column", "dummies"])
def test_agreement_with_wls(lib, batch, rows, constant):
    rng = np.random.default_rng(0)
    X, y, weights = (
        rng.normal(size=(batch, rows, 3)) + 2,
        rng.normal(size=(batch, rows)) + 5,
        rng.uniform(0.1, 3, rows),
    )
    if constant == "column":
        X[..., 1] = 2.5
    elif constant == "dummies":
        X[..., 0] = np.arange(rows) % 2
        X[..., 1] = 1 - X[..., 0]
    y[:, 3], weights[5], intercept = np.nan, 0, constant == "intercept"
    fit = lib.lstsq(X, y, weights=weights, intercept=intercept, nan_policy="omit", stats=True)

    kept = np.delete(np.arange(rows), [3, 5])
    exog = sm.add_constant(X[-1], prepend=False) if intercept else X[-1]
    peer, stats = sm.WLS(y[-1, kept], exog[kept], weights[kept]).fit(), fit.stats
    found = stats.rss[-1], stats.dof[-1], stats.sigma[-1] ** 2, *stats.stderr[-1]
    assert_allclose(found, [peer.ssr, peer.df_resid, peer.scale, *peer.bse[:3]], rtol=1e-10)
    assert_allclose(stats.r2[-1], peer.rsquared, atol=1e-12)
    assert_allclose(stats.cov[-1], peer.cov_params()[:3, :3], rtol=1e-8)
    assert_allclose(stats.intercept_stderr[-1], peer.bse[3]) if intercept else assert_array_equal(
        stats.intercept_stderr, None
    )


@pytest.mark.parametrize(
    ("batch", "rows", "columns"), [(1, 12, 4), (300, 12, 4), (1, 5, 8), (300, 5, 8)]
)
@pytest.mark.parametrize("is_complex", [False, True])
def test_the_ridge_sandwich(lib, batch, rows, columns, is_complex):
    rng = np.random.default_rng(1)
    X, y = (oracle.gaussian(rng, (batch, rows, n), is_complex) + 1 for n in (columns, 2))
    weights = rng.uniform(0.5, 2, rows)
    stats = lib.lstsq(X, y, alpha=3.0, weights=weights, intercept=True, stats=True).stats

    A, b = (a * np.sqrt(weights)[:, None] for a in (np.column_stack([X[-1], np.ones(rows)]), y[-1]))
    solver = np.linalg.solve(A.conj().T @ A + np.diag([3.0] * columns + [0]), A.conj().T)
    dof, rss = rows - np.trace(A @ solver).real, (np.abs(b - A @ solver @ b) ** 2).sum(axis=0)
    cov = (solver @ solver.conj().T)[..., None] * rss / dof
    assert_allclose([stats.dof[-1], stats.rss[-1]], [[dof, dof], rss], rtol=1e-11)
    assert_allclose(stats.cov[-1], cov[:-1, :-1], rtol=1e-9, atol=1e-15)
    assert_allclose(stats.intercept_stderr[-1] ** 2, cov[-1, -1].real, rtol=1e-10)


def test_ridge_statistics_of_a_very_tall_problem(numpy):
    rng = np.random.default_rng(2)
    X, y = rng.normal(size=(90_001, 3)), rng.normal(size=90_001)
    stats = numpy.lstsq(X, y, alpha=1e5, stats=True).stats
    solver = np.linalg.solve(X.T @ X + 1e5 * np.eye(3), X.T)
    assert_allclose(stats.dof, len(X) - np.trace(solver @ X), rtol=1e-13)
    assert_allclose(stats.cov, solver @ solver.T * stats.sigma**2, rtol=1e-9)


def test_only_what_is_undetermined_is_nan(lib):
    rng = np.random.default_rng(3)
    x, y, g = rng.normal(size=20), rng.normal(size=20), np.arange(20.0) % 2
    peer = sm.OLS(y, np.column_stack([x, g, g**0])).fit()
    for third, level in (1 - g, np.nan), (1e6 * g, peer.bse[2]):
        stats = lib.lstsq(np.column_stack([x, g, third]), y, intercept=True, stats=True).stats
        assert_allclose(
            [*stats.stderr, stats.intercept_stderr], [peer.bse[0], np.nan, np.nan, level]
        )
        assert_array_equal(np.isfinite(stats.cov), np.diag([True, False, False]))
        assert stats.dof == 17


@pytest.mark.parametrize("shape", [(3, 3), (3, 5)], ids=str)
def test_an_exact_interpolation_says_nothing_of_the_noise(lib, shape):
    stats = lib.lstsq(np.random.default_rng(4).normal(size=shape), np.arange(3.0), stats=True).stats
    assert stats.dof == 0
    assert np.isnan([stats.sigma, *stats.stderr, *stats.cov.flat]).all()


def test_repeated_rows_of_a_wide_design_do(lib):
    X = np.array([[1.0, 0, 0, 0], [1, 0, 0, 0], [0, 1, 1, 0]])
    stats = lib.lstsq(X, np.array([1.0, 3, 7]), stats=True).stats
    assert_allclose([stats.dof, stats.rss, *stats.stderr], [1, 2, 1, np.nan, np.nan, np.nan])


@PATHS
def test_a_close_fit_keeps_its_residual(lib, batch, rows):
    x = 2.0**30 + np.arange(rows)
    wiggle = np.resize([1, -2, 1], rows) * (np.arange(rows) < rows // 3 * 3) * 2.0**-12
    stats = lib.lstsq(
        np.tile(x[:, None], (batch, 1, 1)), x + wiggle, intercept=True, stats=True
    ).stats
    assert_allclose(stats.rss, wiggle @ wiggle, rtol=1e-7)


def test_a_failed_problem_has_no_statistics(lib):
    y = np.array([[1, 2, 4.0], [1, np.nan, 2], [5, 5, 5]])
    stats = lib.lstsq(np.arange(3.0)[None, :, None], y, intercept=True, stats=True).stats
    assert_allclose(stats.r2, [27 / 28, np.nan, np.nan])
    for name, field in vars(stats).items():
        assert np.isfinite(field[0]).all(), name
        assert np.isnan(field[1]).all(), name


@PATHS
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_constant_target_has_no_r2(numpy, batch, rows, intercept, dtype):
    rng = np.random.default_rng(5)
    X = rng.normal(size=(batch, rows, 3)).astype(dtype)
    X[..., 0] = X[..., 0] if intercept else 1
    y = np.ones((batch, rows, 4), dtype) * np.array([0, 0.1, 5, 1e9], dtype)
    for weights in None, rng.uniform(0.1, 3, rows):
        stats = numpy.lstsq(X, y, weights=weights, intercept=intercept, stats=True).stats
        assert np.isnan(stats.r2).all()


@PATHS
@pytest.mark.parametrize("weight", [1e-200, 1e200])
def test_the_scale_of_the_weights_changes_only_the_rss(numpy, batch, rows, weight):
    rng = np.random.default_rng(6)
    X, y = rng.normal(size=(batch, rows, 3)), rng.normal(size=(batch, rows))
    plain = numpy.lstsq(X, y, intercept=True, stats=True).stats
    stats = numpy.lstsq(X, y, weights=np.full(rows, weight), intercept=True, stats=True).stats
    assert_allclose(stats.rss / weight, plain.rss)
    assert_allclose(stats.stderr, plain.stderr)
    assert_allclose(stats.r2, plain.r2, atol=1e-12)
