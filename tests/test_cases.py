"""Small inputs with known answers, on every backend."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lsq_xp as lsq
from lsq_xp import Status

BOTH_FORMS = pytest.mark.parametrize("method", ["primal", "dual"])
NAN = np.nan


def line(x, dtype=float):
    return np.stack([np.ones(len(x)), np.asarray(x, float)], axis=1).astype(dtype)


def floats(*values):
    return np.array(values, float)


@BOTH_FORMS
def test_line_through_two_points(lib, method):
    fit = lib.lstsq(line([2, 3]), floats(13, 17), method=method)
    assert_allclose(fit.coef, [5, 4], rtol=1e-13)
    assert (fit.method, fit.status) == (method, Status.OK)


@BOTH_FORMS
@pytest.mark.parametrize(("alpha", "right"), [(1e-3, [11.4437, 1.9836]), (0, [11.4509, 1.9828])])
def test_line_through_primes(lib, method, alpha, right):
    X, y = line([2, 3, 5, 7, 11, 13]), floats(13, 17, 23, 29, 31, 37)
    assert_allclose(lib.lstsq(X, y, alpha=alpha, method=method).coef, right, atol=5e-5)


@pytest.mark.parametrize("method", ["auto", "primal", "dual"])
def test_wide_ridge(lib, method):
    X = floats([1, 2, 3, 5, 7], [1, 3, 5, 7, 11], [1, 5, 7, 11, 13])
    fit = lib.lstsq(X, floats(1, -1, 1), alpha=1e-3, method=method)
    assert_allclose(fit.coef, [1.627295, -0.075596, -1.320899, 1.476102, -0.556916], atol=5e-7)
    assert fit.method == ("dual" if method == "auto" else method)


def test_slope_is_covariance_over_variance(lib):
    x, y = np.random.default_rng(0).normal(size=(2, 9))
    slope = ((x * y).mean() - x.mean() * y.mean()) / ((x * x).mean() - x.mean() ** 2)
    assert_allclose(lib.lstsq(line(x), y).coef[1], slope, rtol=1e-13)


@pytest.mark.parametrize("rank", [2, 4])
def test_residual_is_orthogonal_and_pinv_projects(lib, rank):
    rng = np.random.default_rng(1)
    X, y = rng.normal(size=(9, rank)) @ rng.normal(size=(rank, 4)), rng.normal(size=9)
    assert_allclose(X.T @ (y - X @ lib.lstsq(X, y).coef), 0, atol=1e-13)
    projection = X @ lib.host(lsq.pinv(lib.array(X)))
    assert_allclose(projection @ projection, projection, atol=1e-13)
    assert_allclose(projection.T, projection, atol=1e-13)
    assert_allclose(np.trace(projection), rank)


def test_timestamps(lib):
    x, y = 1.7e9 + floats(0, 60, 120, 180), floats(5, 8, 11, 14)
    fit = lib.lstsq(line(x), y)
    assert_allclose(fit.coef, [-84999995, 0.05], rtol=1e-8)
    assert fit.status == Status.OK
    fit = lib.lstsq(x[:, None], y, intercept=True)
    assert_allclose([fit.intercept, *fit.coef], [-84999995, 0.05], rtol=1e-14)


def test_years_in_float32(lib):
    fit = lib.lstsq(line([2020, 2021, 2022, 2023], np.float32), np.float32([1, 3, 5, 7]))
    assert_allclose(fit.coef, [-4039, 2], rtol=1e-3)
    assert (fit.coef.dtype, fit.status) == (np.float32, Status.OK)


def test_repeated_rows_in_float32(lib):
    X = np.tile(np.float32([[1024, 1], [1024, -1], [-1024, 1], [-1024, -1]]), (4096, 1))
    right = np.float32([2**-10, 2])
    assert_allclose(lib.lstsq(X, X @ right).coef, right, rtol=1e-6)


def test_dummy_variable_trap(lib):
    g = np.arange(40.0) % 2
    fit = lib.lstsq(np.stack([g**0, g, 1 - g], axis=1), np.arange(40.0))
    assert_allclose(fit.coef, [13, 7, 6], rtol=1e-13)
    assert (fit.rank, fit.status) == (2, Status.RANK_DEFICIENT)


def test_rank_one(lib):
    fit = lib.lstsq(floats([1, 2], [2, 4], [3, 6]), floats(1, 2, 4), stats=True)
    assert_allclose([*fit.coef, fit.stats.rss], [17 / 70, 17 / 35, 5 / 14], rtol=1e-13)
    assert fit.rank == 1


def test_lauchli(lib):
    e = 2.0**-27
    fit = lib.lstsq(floats([1, 1], [e, 0], [0, e]), floats(3, e, 2 * e))
    assert_allclose(fit.coef, [1, 2], rtol=1e-7)
    assert fit.status == Status.OK


def test_singular_member_of_a_stack(lib):
    fit = lib.lstsq(floats([[1, 0], [0, 1]], [[1, 1], [0, 0]]), floats(2, 4))
    assert_allclose(fit.coef, [[2, 4], [1, 1]], rtol=1e-14)
    assert_array_equal(fit.status, [Status.OK, Status.RANK_DEFICIENT])


def test_complex(lib):
    fit = lib.lstsq(np.array([[1], [1j]]), floats(1, 1), stats=True)
    assert_allclose([*fit.coef, fit.stats.rss], [(1 - 1j) / 2, 1], rtol=1e-14)


def test_one_row_ridge(lib):
    assert_allclose(lib.lstsq(floats([1, 2, 2]), floats(10), alpha=1).coef, [1, 2, 2], rtol=1e-14)


def test_weights_multiply_squares(lib):
    assert_allclose(lib.lstsq(np.ones((2, 1)), floats(0, 10), weights=floats(1, 2)).coef, [20 / 3])


def test_weights_as_a_batch(lib):
    fit = lib.lstsq(line([0, 1, 2]), floats(1, 2, 4), weights=floats([1, 2, 1], [1, 1, 0]))
    assert_allclose(fit.coef, [[3 / 4, 3 / 2], [1, 1]], rtol=1e-14)


def test_each_series_keeps_its_own_gaps(lib):
    y = floats([1, 3, NAN, 7, 9], [NAN, 4, 3, NAN, 1], [0, 1, 2, 3, 10])
    X, right = line(range(5)), floats([1, 2], [5, -1], [-6 / 5, 11 / 5])
    assert_allclose(lib.lstsq(X[None], y, nan_policy="omit").coef, right, rtol=1e-13)
    assert_allclose(lib.lstsq(X, y.T, nan_policy="omit").coef, right.T, rtol=1e-13)


def test_statistics_of_a_line(lib):
    x, y = floats(0, 1, 2), floats(1, 2, 4)
    fit = lib.lstsq(line(x), y, stats=True)
    assert_allclose(
        [*fit.coef, *np.diag(fit.stats.cov), fit.stats.r2], [5 / 6, 3 / 2, 5 / 36, 1 / 12, 27 / 28]
    )
    stats = lib.lstsq(x[:, None], y, intercept=True, stats=True).stats
    assert_allclose(
        [stats.intercept_stderr**2, *stats.stderr**2, stats.r2], [5 / 36, 1 / 12, 27 / 28]
    )


def test_ridge_far_from_the_origin(lib):
    fit = lib.lstsq(1e8 + np.arange(4.0)[:, None], floats(1, 3, 5, 8), intercept=True, alpha=1)
    assert_allclose([fit.intercept, *fit.coef], [-4599999967 / 24, 23 / 12], rtol=1e-14)
