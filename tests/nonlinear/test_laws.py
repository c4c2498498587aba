"""`exponential_fit` and `power_fit`."""

import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import lsq_xp as lsq
from lsq_xp import Status
from tests.libraries import Numpy

NUMPY = Numpy()


def test_known_answers(lib):
    x, y = 100.0 * np.arange(6), np.array([9, 5, 3, 2, 1.5, 1.25])
    fit = lib.fit(lsq.exponential_fit, x, y, offset=True)
    assert_allclose([*fit.params, fit.status], [8, -np.log(2) / 100, 1, 0], rtol=1e-9)
    x, y = np.arange(4.0), np.array([[8, 4, 2, 0.1], [1, 2, 4, 8], [0, 0, 0, 1]])
    fit = lib.fit(lsq.exponential_fit, x, y)
    assert_allclose(fit.params[:2], [[8.0906543, -0.7648483], [1, np.log(2)]], rtol=1e-7)
    assert_array_equal(fit.status, [0, 0, Status.NOT_CONVERGED])
    fit = lib.fit(lsq.exponential_fit, x, y, errors="multiplicative", nan_policy="omit")
    assert_allclose(fit.params[0], [12.68, -1.384], rtol=1e-3)
    assert_array_equal(fit.status, [0, 0, Status.INVALID_DATA])


@settings(max_examples=100)
@given(
    seed=st.integers(0, 999),
    power=st.booleans(),
    offset=st.booleans(),
    rate=st.sampled_from([-9, -2.5, -0.6, 0.5, 3]),
    amplitude=st.sampled_from([-2, 5e8]),
    unit=st.sampled_from([1, 1e-9, 1e7]),
)
def test_against_scipy_started_at_the_truth(seed, power, offset, rate, amplitude, unit):
    rng = np.random.default_rng(seed)
    x = rng.permutation(np.linspace(1, 3, 30))
    t = np.log(x) if power else x

    def model(t, a, k, c=0):
        return a * np.exp(k * t) + c

    truth = [1, rate, 0.3 * np.exp(rate * t).max()][: 2 + offset]
    y = model(t, *truth)
    y += 0.01 * np.ptp(y) * rng.normal(size=30)
    y[4] = np.nan
    right, cov = scipy.optimize.curve_fit(
        model, t, y, truth, nan_policy="omit", ftol=1e-15, xtol=1e-15
    )
    function = lsq.power_fit if power else lsq.exponential_fit
    plain = function(x, y, offset=offset, nan_policy="omit", stats=True)
    assert (abs(plain.params - right) < 1e-4 * plain.stats.stderr).all()
    assert_allclose(plain.stats.cov, cov, rtol=2e-3)
    fit = function(unit * x, amplitude * y, offset=offset, nan_policy="omit")
    assert_allclose(fit.predict(unit * x) / amplitude, plain.predict(x), atol=1e-7 * np.nanmax(y))


def test_timestamps(lib):
    x = 1.7e9 + 60 * np.arange(20.0)
    y = 5 * np.exp(-(x - x[0]) / 300) - 1
    fit = lib.fit(lsq.exponential_fit, x, y, offset=True)
    assert_allclose([*fit.params, fit.status], [np.inf, -1 / 300, -1, 0])
    assert_allclose(fit.predict(x), y, atol=1e-12)


def test_the_domain_of_a_power(lib):
    x = np.array([[0, 1, 4, 9], [-1, 1, 4, 9], [1e-6, 1, 1e3, 1e6]])
    y = 3 * np.sqrt(abs(x))
    fit = lib.fit(lsq.power_fit, x, y + 2, offset=True)
    assert_allclose(fit.params, [[3, 0.5, 2], [np.nan] * 3, [3, 0.5, 2]], rtol=1e-8)
    assert_allclose(fit.predict(np.array([0.0, 16]))[0], [2, 14])
    fit = lib.fit(lsq.power_fit, x, y, errors="multiplicative")
    assert_array_equal(fit.status, [2, 2, 0])
    assert_allclose(fit.params[2], [3, 0.5])


def test_multiplicative_statistics_are_the_lines():
    x, y = np.arange(1.0, 7), np.array([[2, 3, 5, 9, 14, 30], [9, 7, 4, 3, 3, 1]])
    fit = lsq.exponential_fit(x, y, errors="multiplicative", stats=True)
    line = lsq.polynomial_fit(x, np.log(y), 1, stats=True)
    assert_allclose(fit.stats.stderr / fit.params ** [1, 0], line.stats.stderr)
    assert_allclose(fit.stats.r2, line.stats.r2)


def test_curves_that_are_no_exponential():
    x = np.arange(9.0)
    fit = NUMPY.fit(lsq.exponential_fit, x, np.stack([2 * x + 1, x * 0 + 3, x * 0]), offset=True)
    assert_array_equal(fit.status, [Status.NOT_CONVERGED, 1, 1])
    assert_allclose(fit.predict(x), [2 * x + 1, x * 0 + 3, x * 0], atol=1e-6)
    assert_allclose(lsq.exponential_fit(x, x * 0 + 3).params, [3, 0], atol=1e-12)
    with pytest.raises(ValueError, match="offset=True needs"):
        lsq.power_fit(x, x, offset=True, errors="multiplicative")
