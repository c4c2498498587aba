"""Rank, and the minimum norm in the caller's units."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import lsq_xp as lsq
from lsq_xp import Status
from tests import oracle
from tests.libraries import Numpy


def exact_least_norm(left, right, y):
    """`pinv(left @ right) @ y` in rational arithmetic, for factors of full rank."""

    def solve(matrix, vector):
        rows = np.column_stack([matrix, vector])
        for i in range(len(rows)):
            rows[i] /= rows[i, i]
            rows -= np.outer(rows[:, i] * (np.arange(len(rows)) != i), rows[i])
        return rows[:, -1]

    left, right, y = (np.vectorize(Fraction)(a) for a in (left, right, y))
    return (right.T @ solve(right @ right.T, solve(left.T @ left, left.T @ y))).astype(float)


@pytest.mark.parametrize("tall", [True, False], ids=["tall", "wide"])
def test_least_norm_in_any_units(lib, tall):
    @given(st.integers(0, 2**32), st.integers(1, 4), st.sampled_from([0, 10, 60]))
    def check(seed, rank, reach):
        rng = np.random.default_rng(seed)
        long = np.vstack([4 * np.eye(rank), rng.integers(-3, 4, (12 - rank, rank))])
        # Sparse dependencies leave some columns out, and those must not be disturbed.
        links = rng.integers(-2, 3, (rank, 6 - rank)) * (rng.random((rank, 6 - rank)) < 0.5)
        units = 2.0 ** rng.integers(-reach, reach + 1, 6)
        short = rng.permutation(np.hstack([np.eye(rank), links]), axis=1) * units
        left, right = (long, short) if tall else (short.T, long.T)
        y = rng.normal(size=len(left)) * (1 if tall else units)
        fit = lib.lstsq(left @ right, y)
        assert (fit.rank, fit.status) == (rank, Status.RANK_DEFICIENT)
        exact = exact_least_norm(left, right, y)
        scale = np.linalg.norm(left @ right, axis=0) if tall else 1
        assert np.linalg.norm(scale * (fit.coef - exact)) <= 1e-11 * np.linalg.norm(scale * exact)
        assert np.linalg.norm(fit.coef) <= (1 + 1e-11) * np.linalg.norm(exact)

    check()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(300, 30, 6), (300, 6, 30), (20, 3000, 12)], ids=str)
def test_no_dependent_design_passes_for_full_rank(lib, dtype, shape):
    rng, rank = np.random.default_rng(0), min(shape[1:]) - 1
    X = rng.normal(size=(*shape[:2], rank)) @ rng.normal(size=(shape[0], rank, shape[2]))
    fit = lib.lstsq(X.astype(dtype), rng.normal(size=shape[:2]).astype(dtype))
    assert_array_equal(fit.rank, rank)
    assert_array_equal(fit.status, Status.RANK_DEFICIENT)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rows", [40, 500, 400_000])
def test_the_cutoff_holds_at_any_length(lib, dtype, rows):
    g = (np.arange(rows) % 4 == 0).astype(dtype)
    fit = lib.lstsq(
        np.stack([g**0, g, 1 - g], axis=1), 1 + 3 * g, weights=np.full(rows, 0.1, dtype)
    )
    assert (fit.rank, fit.status) == (2, Status.RANK_DEFICIENT)
    assert_allclose(fit.coef, [5 / 3, 7 / 3, -2 / 3], rtol=300 * np.finfo(dtype).eps)


@pytest.mark.parametrize("copies", [1, 300])
def test_a_constant_column_beside_an_intercept_is_zero(lib, copies):
    x = np.arange(7.0)
    noise = np.where(x % 2, 0.1 + 0.2, 0.3)
    fit = lib.lstsq(
        np.tile(np.stack([x, noise, 0 * x], axis=1), (copies, 1, 1)),
        2 + 3 * x + x % 2,
        intercept=True,
    )
    slope, level = np.polyfit(x, 2 + 3 * x + x % 2, 1)
    assert_allclose(fit.coef[-1], [slope, 0, 0], atol=1e-13)
    assert_allclose(fit.intercept[-1], level)
    assert_array_equal(fit.rank, 1)


def test_a_duplicate_does_not_spoil_an_ill_conditioned_fit(lib):
    x = np.linspace(5, 9, 40)
    X = x[:, None] ** np.arange(9)
    y = np.sin(x)
    plain, fit = lib.lstsq(X, y), lib.lstsq(np.column_stack([X, X[:, 4]]), y)
    assert fit.rank == 9
    assert_allclose(np.column_stack([X, X[:, 4]]) @ fit.coef, X @ plain.coef, atol=1e-9)
    assert_allclose(fit.coef[[4, 9]], plain.coef[4] / 2, rtol=1e-4)


def test_too_few_points_is_deficient_but_a_wide_design_is_not(lib):
    X, y = np.array([[1.0, 2, 0], [1, 0, 5], [3, 1, 1], [0, 1, 7]]), np.array([1.0, 2, 3, 4])
    fit = lib.lstsq(X, y, weights=np.array([1.0, 1, 0, 0]))
    assert (fit.rank, fit.status) == (2, Status.RANK_DEFICIENT)
    assert_allclose(fit.coef, np.linalg.pinv(X[:2]) @ y[:2])
    fit = lib.lstsq(
        X.T, y[:3], weights=np.array([[1.0, 1, 1], [1, 0, 1], [0, 0, 1]]), intercept=True
    )
    assert_array_equal(fit.rank, [2, 1, 0])
    assert_array_equal(fit.status, Status.OK)
    assert_allclose([*fit.coef[2], fit.intercept[2]], [0, 0, 0, 0, 3], atol=1e-14)


@pytest.mark.parametrize("intercept", [False, True])
def test_conflicting_rows_of_a_wide_design_are_weighed(lib, intercept):
    rng = np.random.default_rng(1)
    X, y, weights = rng.normal(size=(5, 9)), rng.normal(size=5), np.array([1, 50, 0, 2, 0.1])
    X[1] = X[0]
    fit = lib.lstsq(X, y, weights=weights, intercept=intercept)
    assert (fit.rank, fit.status) == (3 - intercept, Status.RANK_DEFICIENT)
    coef, level = oracle.reference(X, y, weights=weights, intercept=intercept)
    assert_allclose([*fit.coef, fit.intercept], [*coef, level], atol=1e-13)


@pytest.mark.parametrize("shape", [(6, 3), (3, 6)], ids=str)
def test_a_vanishing_penalty_gives_its_limit(lib, shape):
    X, y = (
        np.outer(np.arange(shape[0]) + 1.0, np.arange(shape[1]) + 1.0),
        np.cos(np.arange(shape[0])),
    )
    fit = lib.lstsq(X, y, alpha=1e-60)
    assert fit.status == Status.OK
    assert_allclose(fit.coef, np.linalg.pinv(X) @ y)


def test_a_huge_penalty_keeps_the_digits_of_tiny_coefficients(lib):
    X, y = np.random.default_rng(2).normal(size=(2, 6, 4))
    for a in X, X[:2]:
        assert_allclose(
            lib.lstsq(a, y[: len(a), 0], alpha=1e300).coef, a.T @ y[: len(a), 0] / 1e300
        )


@pytest.mark.parametrize("copies", [1, 300])
def test_rcond_cuts_the_scaled_singular_values(lib, copies):
    X = np.tile(
        oracle.design(np.random.default_rng(3), 20, 4, 1e3, "one small") * [1, 1e9, 1, 1e-9],
        (copies, 1, 1),
    )
    assert_array_equal(lib.lstsq(X, np.ones(20), rcond=1e-2).rank, 3)
    assert_array_equal(lib.lstsq(X, np.ones(20), rcond=1e-5).rank, 4)


def test_a_zero_design(lib):
    for shape in (4, 2), (2, 4):
        fit = lib.lstsq(np.zeros(shape), np.ones(shape[0]))
        assert_array_equal([*fit.coef, fit.rank], 0)
        assert fit.status == Status.RANK_DEFICIENT


@pytest.mark.parametrize("shape", [(2, 7, 3), (2, 3, 7), (4, 4), (3000, 2)], ids=str)
@pytest.mark.parametrize("is_complex", [False, True])
def test_pinv(lib, shape, is_complex):
    X = oracle.gaussian(np.random.default_rng(4), shape, is_complex)
    assert_allclose(lib.host(lsq.pinv(lib.array(X))), np.linalg.pinv(X), atol=1e-13)


def test_pinv_with_a_path_of_penalties(lib):
    X, alpha = np.random.default_rng(5).normal(size=(6, 3)), np.array([0.0, 2.0])
    right = np.linalg.inv(X.T @ X + alpha[:, None, None] * np.eye(3)) @ X.T
    assert_allclose(lib.host(lsq.pinv(lib.array(X), alpha=lib.array(alpha))), right, atol=1e-14)


def test_pinv_ignores_units_and_reports_bad_data(lib):
    X, units = np.random.default_rng(6).normal(size=(2, 6, 3)), np.array([1e100, 1, 1e-100])
    right = np.linalg.pinv(X[0])
    X[1, 2, 1] = np.nan
    with pytest.warns(lsq.FitWarning, match="1 of 2"):
        inverse = lib.host(lsq.pinv(lib.array(X * units)))
    assert_allclose(inverse[0] * units[:, None], right, atol=1e-14)
    assert np.isnan(inverse[1]).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
@pytest.mark.parametrize("tall", [True, False], ids=["tall", "wide"])
def test_a_batch_of_dependent_designs(lib, tall, dtype):
    """Large enough for the QR kernel and for deflation, with a rank and units for each problem."""
    rng, count, order = np.random.default_rng(0), 60, 9
    ranks, left = rng.integers(order - 3, order + 1, count), rng.integers(-3, 4, (count, 90, order))
    links = rng.integers(-2, 3, (count, order, order)) * (rng.random((count, order, order)) < 0.4)
    units = 2.0 ** rng.integers(-10, 11, (count, order))
    factors = []
    for rank, long, link, unit in zip(ranks, left, links, units, strict=True):
        short = rng.permutation(np.hstack([np.eye(rank), link[:rank, rank:]]), axis=1) * unit
        factors.append((long[:, :rank] * 1.0, short) if tall else (short.T, long[:, :rank].T * 1.0))
    X, phase = np.array([a @ b for a, b in factors]), 1j if dtype is np.complex128 else 1
    y = (X @ rng.integers(-3, 4, (count, X.shape[-1], 1)))[..., 0] + (
        rng.integers(-3, 4, X.shape[:-1]) if tall else 0
    )
    fit = lib.lstsq((X * phase).astype(dtype), y.astype(dtype))
    assert_array_equal(fit.rank, ranks)
    for i in range(0, count, 6):
        right = exact_least_norm(*factors[i], y[i].astype(dtype).real.astype(float))
        scale = np.linalg.norm(X[i], axis=0) if tall else 1
        error = np.linalg.norm((fit.coef[i] * phase - right) * scale)
        assert error < 2e3 * np.finfo(dtype).eps * np.linalg.norm(right * scale)


@pytest.mark.parametrize("gap", [0, 1e-13, 1e-9])
def test_deflation_gives_what_the_svd_does(monkeypatch, gap):
    rng = np.random.default_rng(0)
    X = np.concatenate([rng.normal(size=(40, 80, 5)), np.eye(4)[rng.integers(0, 4, (40, 80))]], -1)
    X[::2, :, 1] = X[::2, :, 0] + gap * X[::2, :, 1]
    y, fits = rng.normal(size=(40, 80)), []
    for least in 0, np.inf:
        monkeypatch.setattr("lsq_xp._solver.rank.WORTH_DEFLATING", least)
        fits.append(Numpy().lstsq(X, y, intercept=True, stats=True))
    assert_array_equal(fits[0].rank, np.tile([8 - (not gap), 8], 20))
    size, bound = np.linalg.norm(fits[1].coef, axis=-1), 30 * np.finfo(float).eps / (gap or 1e-2)
    assert (np.linalg.norm(fits[0].coef - fits[1].coef, axis=-1) < bound * size).all()
    assert_allclose(fits[0].stats.stderr, fits[1].stats.stderr, rtol=bound)


@pytest.mark.parametrize("shape", [(20, 5), (3_000, 20, 5), (6, 100, 40)], ids=str)
def test_pinv_projects_as_well_as_qr_would(lib, shape):
    rng, (rows, order) = np.random.default_rng(0), shape[-2:]
    for k in 3, 60, 1e3, 1e5:
        X = oracle.design(rng, rows, order, k) * rng.uniform(1, 2, (*shape[:-2], rows, 1))
        inverse, bound = lib.host(lsq.pinv(lib.array(X))), 30 * k * np.finfo(float).eps
        assert abs(X @ inverse - (X @ inverse).mT).max() < bound
        assert abs(inverse @ X - np.eye(order)).max() < bound


def test_a_batch_on_both_sides_of_the_cutoff(lib):
    """Some are clearly of full rank, some only by the SVD, and some deficient."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 40, 8))
    X[..., 1] = X[..., 0] + np.geomspace(1e-16, 1e-11, 60)[:, None] * X[..., 1]
    fit = lib.lstsq(X, X.sum(axis=-1))
    assert set(fit.rank.tolist()) == {7, 8}
    assert_allclose(fit.predict(X), X.sum(axis=-1), atol=1e-12)


def test_an_empty_column_gets_zero_under_the_faintest_penalty(lib):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 20, 6)), rng.normal(size=(30, 20))
    X[..., 2], X[..., 4] = 0, X[..., 0] + X[..., 5]
    fit = lib.lstsq(X, y, alpha=np.geomspace(1e-40, 1e-30, 30))
    assert_array_equal(fit.coef[:, 2], 0)
    assert_allclose(fit.predict(X), (X @ np.linalg.pinv(X, 1e-12) @ y[..., None])[..., 0], atol=0.1)
