"""`predict_stderr`, against the leverage of an orthonormal basis."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lsq_xp as lsq
from tests.conftest import needs

YEARS, LATER = np.linspace(1960, 2010, 80), np.array([1950.0, 1985, 2000, 2020])


def expected(design, y, new, weights=1.0):
    roots = np.sqrt(weights) * ~np.isnan(y)
    q, r = np.linalg.qr(design * roots[:, None])
    b = np.nan_to_num(y) * roots
    sigma = np.linalg.norm(b - q @ (q.conj().T @ b)) / (np.count_nonzero(roots) - len(r)) ** 0.5
    return sigma * np.linalg.norm(new @ np.linalg.inv(r), axis=1)


def centred(x, degree):
    return np.vander((x - 1985) / 25, degree + 1)


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("degree", [1, 6])
def test_polynomials_in_calendar_years(lib, degree, gaps):
    rng = np.random.default_rng(0)
    y, weights = rng.normal(size=(80, 3)), rng.uniform(1, 2, 80)
    y[: 9 * gaps, 1] = np.nan
    fit = lsq.polynomial_fit(
        lib.array(YEARS), lib.array(y), degree, weights=lib.array(weights), axis=0, stats=True,
        nan_policy="omit",
    )  # fmt: skip
    right = [expected(centred(YEARS, degree), own, centred(LATER, degree), weights) for own in y.T]
    assert_allclose(lib.host(fit.predict_stderr(lib.array(LATER))).T, right, rtol=1e-10)
    assert_allclose(lib.host(fit.predict_stderr(2020.0)), np.array(right)[:, -1], rtol=1e-10)


@pytest.mark.parametrize("phase", [1, 1 + 2j], ids=["real", "complex"])
def test_waves_and_a_basis(lib, phase):
    def waves(x):
        return np.column_stack([x**0, np.cos(2 * np.pi * x / 7), np.sin(2 * np.pi * x / 7)])

    y = np.random.default_rng(0).normal(size=80) * phase
    x, data, later = map(lib.array, (YEARS, y, LATER))
    fit = lsq.fourier_fit(x, data, 1, period=7, stats=True)
    assert_allclose(lib.host(fit.predict_stderr(later)), expected(waves(YEARS), y, waves(LATER)))
    right = expected(centred(YEARS, 1), y, centred(LATER, 1))
    line = lsq.basis_fit([lambda x: 1, lambda x: x], x, data, stats=True)
    for fit in line, lsq.polynomial_fit(x, data, 1, stats=True):
        assert_allclose(lib.host(fit.predict_stderr(later)), right)


def test_a_penalty_gives_the_sandwich():
    x, y = np.linspace(0, 2, 30), np.random.default_rng(0).normal(size=30)
    fit, powers = lsq.polynomial_fit(x, y, 2, alpha=3.0, stats=True), x[:, None] ** [0, 1, 2]
    assert_allclose(fit.predict_stderr(x) ** 2, np.diag(powers @ fit.stats.cov @ powers.T))


def test_what_cancels_is_nan_and_a_perfect_fit_is_zero():
    y = np.random.default_rng(0).normal(size=80)
    raw = lsq.basis_fit(lambda x: x[:, None] ** np.arange(5), YEARS, y, stats=True)
    assert np.isnan(raw.predict_stderr(LATER)).all()
    assert lsq.polynomial_fit(YEARS, 0 * y, 2, stats=True).predict_stderr(2000) == 0
    with pytest.raises(ValueError, match="stats=True"):
        lsq.polynomial_fit(YEARS, y, 2).predict_stderr(2000)


def test_lazy_and_traced():
    da, jax = needs("dask.array"), needs("jax")
    y = np.random.default_rng(0).normal(size=(4, 80))

    def bars(y):
        return lsq.polynomial_fit(YEARS, y, 2, stats=True).predict_stderr(LATER)

    assert_allclose(bars(da.from_array(y, (2, 80))).compute(), bars(y))
    with jax.enable_x64(True):
        assert_allclose(jax.jit(bars)(y), bars(y))


@pytest.mark.parametrize("size", [1e-24, 1e21])
def test_a_covariance_out_of_range_gives_nan(size):
    x, y = np.float32([YEARS, size * np.random.default_rng(0).normal(size=80)])
    for fit in lsq.polynomial_fit, lsq.fourier_fit:
        assert np.isnan(fit(x, y, 1, stats=True).predict_stderr(x)).all()


def test_a_numpy_fit_at_points_of_another_library(lib):
    fit = lsq.polynomial_fit(YEARS, np.sin(YEARS), 2, stats=True)
    assert_allclose(lib.host(fit.predict_stderr(lib.array(LATER))), fit.predict_stderr(LATER))


@pytest.mark.filterwarnings("ignore::lsq_xp.FitWarning")
def test_statistics_leave_the_gradient_of_a_prediction_alone():
    torch, data = needs("torch"), np.random.default_rng(0).normal(size=(3, 80))
    data[1, 2:], data[2] = np.nan, 0
    gradients = []
    for stats in False, True:
        y = torch.tensor(data, requires_grad=True)
        fit = lsq.polynomial_fit(YEARS - 1985, y, 2, nan_policy="omit", stats=stats)
        fit.predict(3.0).sum().backward()
        gradients.append(y.grad)
    assert_allclose(*gradients, atol=1e-12, equal_nan=False)
