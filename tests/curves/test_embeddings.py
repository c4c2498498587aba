"""Polynomial, Fourier and user bases."""

import datetime
import pickle
import threading
import tracemalloc

import mpmath
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from numpy.polynomial import Polynomial
from numpy.testing import assert_allclose, assert_array_equal

import lsq_xp as lsq
from lsq_xp import Status
from tests.conftest import needs
from tests.libraries import Numpy
from tests.test_nist import digits, read


def exact_powers(x, y, degree, alpha):
    """With a vanishing alpha it is the answer of least norm."""
    with mpmath.workdps(400):
        A = mpmath.matrix([[mpmath.mpf(float(v)) ** j for j in range(degree + 1)] for v in x])
        gram = A.T * A + mpmath.mpf(alpha or "1e-150") * mpmath.eye(degree + 1)
        return np.array([float(c) for c in mpmath.lu_solve(gram, A.T * mpmath.matrix(y.tolist()))])


def test_known_answers(lib):
    x = np.arange(10.0, 14)
    assert_allclose(lib.fit(lsq.polynomial_fit, x, 2 + 3 * x, 1).coef, [2, 3], rtol=1e-13)
    x, y = np.array([0.0, 1, 2, 5, 7]), np.array([5.0, 2, 1, 2, 4])
    fit = lib.fit(lsq.fourier_fit, x, y, 2, period=4)
    assert_allclose(fit.coef, [3, 2, -1, 0, 0], atol=1e-13)
    assert (fit.rank, fit.status) == (4, Status.RANK_DEFICIENT)
    assert_allclose(fit.predict(x + 400), y)


def test_a_cube_with_gaps_and_weights(lib):
    rng = np.random.default_rng(0)
    x, y, weights = 2000.0 + np.arange(30), rng.normal(size=(30, 9, 8)), rng.uniform(1, 2, 30)
    y[rng.random(y.shape) < 0.2] = np.nan
    y[:, 0, 0], y[2:, 0, 1], y[:2, 0, 1], y[3, 0, 2] = np.nan, np.nan, [1, 2], np.inf
    options = {"weights": weights, "nan_policy": "omit", "stats": True, "axis": 0}
    fit = lib.fit(lsq.polynomial_fit, x, y, 2, **options)
    assert_array_equal(fit.status[0, :4], [3, 1, 2, 0])
    assert_allclose(fit.coef[0, 1], exact_powers(x[:2], y[:2, 0, 1], 2, 0), rtol=1e-9)
    fitted, kept = fit.predict(x), ~np.isnan(y[:, 5, 3])
    assert fitted.shape == y.shape
    assert_allclose(fitted[:2, 0, 1], [1, 2])
    peer = sm.WLS(y[kept, 5, 3], x[kept, None] ** [0, 1, 2], weights[kept]).fit(method="qr")
    assert_allclose(fitted[kept, 5, 3], peer.fittedvalues, atol=1e-9)
    found = fit.coef, fit.stats.stderr, fit.stats.r2, fit.stats.dof, fit.stats.cov
    right = peer.params, peer.bse, peer.rsquared, peer.df_resid, peer.cov_params()
    for own, other in zip(found, right, strict=True):
        assert_allclose(own[5, 3], other, rtol=1e-6)


@given(
    seed=st.integers(0, 99),
    degree=st.integers(0, 5),
    points=st.integers(1, 12),
    place=st.sampled_from([(0, 1), (0, 1e3), (0, 1e-3), (2020, 10), (1.7e9, 1e5), (-5, 1)]),
    alpha=st.sampled_from([0, 1e-6, 1, 1e4]),
)
def test_penalty_and_least_norm_are_in_the_callers_x(seed, degree, points, place, alpha):
    rng = np.random.default_rng(seed)
    x = place[0] + place[1] * (np.linspace(-1, 1, points) + rng.uniform(-0.05, 0.05, points))
    y = rng.normal(size=points)
    fit = Numpy().fit(lsq.polynomial_fit, x, y, degree, alpha=alpha)
    right = exact_powers(x, y, degree, alpha)
    assert fit.status == (points <= degree and not alpha)
    assert np.linalg.norm(fit.coef - right) <= 1e-8 * np.linalg.norm(right)


def test_a_series_in_a_corner_of_a_shared_x(lib):
    x = np.linspace(0, 1, 2000)
    y = np.stack([np.cos(x), np.where(x < 0.008, np.cos(300 * x), np.nan)])
    fit = lib.fit(lsq.polynomial_fit, x, y, 9, nan_policy="omit")
    assert_array_equal(fit.status, 0)
    assert_allclose(fit.predict(x[:16]), y[:, :16], atol=1e-7)


@pytest.mark.parametrize(
    ("name", "best"),
    [
        ("Filip", 13.5), ("Norris", 13.1), ("Pontius", 13.2), ("Wampler1", 9.8),
        ("Wampler2", 13.1), ("Wampler3", 9.7), ("Wampler4", 9.2), ("Wampler5", 7.4),
    ],
)  # fmt: skip
def test_nist(lib, shared, name, best):
    case, X, y, _ = read(shared, name)
    fit = lib.fit(lsq.polynomial_fit, X[:, 1], y, case["degree"], stats=True)
    print(f"{name}: {digits(fit.coef, case['certified']):.1f} digits")
    assert digits(fit.coef, case["certified"]) >= best - 1
    assert_allclose(
        fit.stats.stderr, case["certified_sd"], rtol=1e-9, atol=1e-8 * (not case["rss"])
    )


DAYS = np.datetime64("2024-01-01") + np.arange(40)


@pytest.mark.parametrize(
    "dates",
    [
        DAYS, DAYS.astype("M8[ns]"), DAYS.tolist(), pd.Series(DAYS),
        pd.DatetimeIndex(DAYS, tz="UTC").tz_convert("Asia/Tokyo"),
    ],
    ids=["days", "nanoseconds", "list", "pandas", "zoned"],
)  # fmt: skip
def test_dates_count_in_seconds_since_1970(dates):
    days = np.arange(40)
    fit = lsq.polynomial_fit(dates, 3 + 2 * days, 1)
    assert_allclose(fit.coef, [3 - 2 * 19723, 2 / 86400])
    assert_allclose(fit.predict(np.datetime64("2024-01-02T12")), 6)
    wave = np.sin(2 * np.pi * (19723 + days) / 7)
    for week in np.timedelta64(1, "W"), datetime.timedelta(7):
        assert_allclose(lsq.fourier_fit(dates, wave, 1, period=week).coef, [0, 0, 1], atol=1e-10)


def test_digits_beyond_the_working_precision():
    ticks = np.datetime64("2024-01-01", "ns") + np.arange(9)
    for x in ticks, ticks.astype(np.int64):
        assert_allclose(
            lsq.polynomial_fit(x, np.arange(9) ** 2, 2).predict(x), np.arange(9) ** 2, atol=1e-6
        )
    ticks[3] = "NaT"
    assert lsq.polynomial_fit(ticks, np.arange(9), 1, nan_policy="omit").ok


def test_timestamps_in_float32_jax():
    jnp = pytest.importorskip("jax.numpy")
    x, y = 1_700_000_000 + 60 * np.arange(4), jnp.array([5.0, 8, 11, 14])
    for own in x, x.astype(float), jnp.asarray(x):
        fit = lsq.polynomial_fit(own, y, 1)
        assert_allclose(fit.coef, [-84999995, 0.05], rtol=1e-6)
        assert_allclose(fit.predict(own), y, rtol=1e-6)
    wave = jnp.sin(x % 240 / 240 * 2 * np.pi)
    assert_allclose(lsq.fourier_fit(x, wave, 1, period=240).coef, [0, 0, 1], atol=1e-6)


@pytest.mark.parametrize(
    ("terms", "kept"), [("both", slice(5)), ("sin", [2, 4]), ("cos", [0, 1, 3])]
)
def test_fourier_terms_far_from_zero(lib, terms, kept):
    x = 1e9 + np.random.default_rng(0).uniform(0, 20, 30)
    X = np.stack([x**0, np.cos(x), np.sin(x), np.cos(2 * x), np.sin(2 * x)], -1)[:, kept]
    coef = np.arange(1.0, X.shape[1] + 1)
    assert_allclose(lib.fit(lsq.fourier_fit, x, X @ coef, 2, terms=terms).coef, coef, rtol=1e-12)


def test_aliases_and_a_batch_of_periods(lib):
    x = 2020 + np.arange(48) / 12
    y = np.cos(10 * np.pi * (x - 2020))
    fit = lib.fit(lsq.fourier_fit, x, y, 7, period=np.array([1, 4.1]))
    assert_array_equal([fit.rank, fit.status], [[12, 15], [1, 0]])
    assert_allclose(fit.coef[0], np.isin(np.arange(15), [9, 13]) / 2, atol=1e-9)


def test_a_basis_as_a_function_or_a_list(lib):
    x = np.array([1, 2, np.nan, 4, 5])
    y = np.array([[3, 9, 0, 33, 51], [2, 5, 0, 17, 26.0]])
    fit = lib.fit(lsq.basis_fit, [lambda x: 1, lambda x: x * x], x, y, nan_policy="omit")
    assert_allclose(fit.coef, [[1, 2], [1, 1]])
    assert_allclose(fit.predict(np.array([3, np.nan])), [[19, np.nan], [10, np.nan]])
    fit = lib.fit(lsq.basis_fit, lambda x: x[..., None] > 0, x, y)
    assert_array_equal(fit.status, Status.INVALID_DATA)


@pytest.mark.parametrize("kind", ["polynomial", "fourier", "basis"])
def test_one_long_series_is_worked_in_blocks(kind):
    x = np.linspace(-1, 1, 2_000_000)
    fit, y = {
        "polynomial": (lambda x, y, **o: lsq.polynomial_fit(x, y, 20, **o), 1 + x**3),
        "fourier": (lambda x, y, **o: lsq.fourier_fit(x, y, 10, period=2, **o), np.sin(np.pi * x)),
        "basis": (
            lambda x, y, **o: lsq.basis_fit(
                lambda x: np.cos(x[:, None] * 3 * np.arange(21)), x, y, **o
            ),
            np.cos(6 * x),
        ),
    }[kind]
    fit(x[::4], y[::4])
    tracemalloc.start()
    found = fit(x, y, stats=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 21 * x.nbytes / 2
    assert_allclose(found.predict(x[::999]), y[::999], atol=1e-10)


def test_a_long_series_on_each_backend(lib):
    x = np.linspace(0, 1, 70_000)
    y = np.where(x < 0.9, 1 + x * x, np.nan)
    fit = lib.fit(lsq.polynomial_fit, x, y, 2, nan_policy="omit")
    assert_allclose(fit.coef, [1, 0, 1], atol=1e-12)
    fit = lib.fit(lsq.basis_fit, [lambda x: x - x[0], lambda x: x**0], x + 1, 3 * x)
    assert_allclose(fit.coef, [3, 0], atol=1e-12)


def test_masks_complex_empty_and_pickle():
    x, y = np.ma.array([0, 1, 1e30, 3], mask=[0, 0, 1, 0]), np.array([1, 3, 0, 7]) * (1 + 1j)
    fit = pickle.loads(pickle.dumps(lsq.polynomial_fit(x, y, 1)))
    assert_allclose(fit.coef, np.array([1, 2]) * (1 + 1j))
    assert "coef" in repr(fit)
    assert_allclose(lsq.polynomial_fit(x.data, np.ma.array(y, mask=x.mask), 1).coef, fit.coef)
    for function in lsq.polynomial_fit, lsq.fourier_fit:
        empty = function(np.arange(5), np.empty((0, 5)), 1, stats=True)
        assert (len(empty.coef), empty.predict([1, 2]).shape) == (0, (0, 2))
        with pytest.warns(lsq.FitWarning, match="NO_DATA"):
            function([], [], 1)
    x = np.random.default_rng(0).normal(size=(3, 9))
    assert_allclose(
        lsq.polynomial_fit(x, np.exp(x), 2).coef[1],
        Polynomial.fit(x[1], np.exp(x[1]), 2).convert().coef,
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lsq.polynomial_fit([1, 2], [1, 2, 3], 1), "x has 2 .*, y has 3"),
        (lambda: lsq.polynomial_fit([1, 2], [1, 2], 1.5), "degree must be an integer"),
        (lambda: lsq.polynomial_fit([1, 2], [1, 2], 1, axis=1), "axis is 1"),
        (lambda: lsq.polynomial_fit([1j, 2], [1, 2], 1), "x must be real"),
        (lambda: lsq.polynomial_fit([1, 2], [1, 2], 1).predict(DAYS), "made to numbers"),
        (lambda: lsq.polynomial_fit([1, np.nan], [1, 2], 1, nan_policy="raise"), "in x"),
        (lambda: lsq.fourier_fit(DAYS, np.ones(40), 1), "period must be given"),
        (lambda: lsq.fourier_fit([1, 2], [1, 2], 1, period=0), "period must be finite and above"),
        (lambda: lsq.fourier_fit(DAYS, np.ones(40), 1, period=np.timedelta64(1, "Y")), "in days"),
        (lambda: lsq.basis_fit(np.sin, [1, 2], [1, 2]), "basis must give shape"),
    ],
)
def test_wrong_calls(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_basis_that_reuses_its_output():
    buffers = {}

    def basis(x):
        out = buffers.setdefault((threading.get_ident(), x.shape), np.ones((*x.shape, 2)))
        out[..., 1] = x
        return out

    x = np.random.default_rng(0).uniform(size=300_000)
    assert_allclose(lsq.basis_fit(basis, x, x**2).coef, np.polyfit(x, x**2, 1)[::-1])


@pytest.mark.parametrize("count", [2, 3, 5, 200])
@pytest.mark.parametrize("level", [np.mean, np.min, np.max, lambda x: x[0]])
def test_a_basis_that_depends_on_other_samples_is_noticed(level, count):
    fit = lsq.basis_fit([lambda x: x - level(x)], [1, 2, 4], [1, 2, 3])
    with pytest.warns(lsq.FitWarning, match="other samples"):
        fit.predict(np.arange(count))


def test_a_basis_that_insists_on_its_own_x():
    def basis(x):
        assert len(x) == 3
        return x[:, None]

    assert_allclose(lsq.basis_fit(basis, [1, 2, 3], [2, 4, 6]).predict([0, 1, 5]), [0, 2, 10])


def test_dates_held_as_objects():
    pd = needs("pandas")
    steps, days = np.arange(6.0), pd.date_range("2020", periods=6)
    wrong, zoned = np.where(steps == 0, 100, steps), days.tz_localize("US/Eastern").to_pydatetime()
    masked = np.ma.array(days.date, mask=steps == 0)
    for x in (
        masked,
        [None, *days[1:]],
        pd.Series(days).where(steps > 0).dt.date,
        [None, *zoned[1:]],
    ):
        assert_allclose(lsq.polynomial_fit(x, wrong, 1, nan_policy="omit").coef[1], 1 / 86400)
    ticks = pd.Series(pd.date_range("2020", periods=6, freq="300ns", tz="CET"))
    for x in ticks.to_numpy(), (ticks - ticks[0]).astype(object):
        assert_allclose(lsq.polynomial_fit(x, steps, 1).coef[1], 1e9 / 300)
    y = np.ma.array([0, pd.NA, 99, 3, pd.NaT, 5], mask=steps == 2, dtype=object)
    assert_allclose(lsq.polynomial_fit(steps, y, 1, nan_policy="omit").coef, [0, 1], atol=1e-14)


def test_many_polynomials_at_the_same_points(lib):
    x, rng = np.linspace(1990, 2020, 12), np.random.default_rng(0)
    y = rng.normal(size=(2, 50, 12))
    y[0, 3] = np.nan
    for own in y, np.where(np.arange(50)[:, None] + np.arange(12) > 50, np.nan, y):
        fit = lib.fit(lsq.polynomial_fit, x, own, 2, nan_policy="omit")
        right = np.polyval(np.polyfit(x - 2000, own[1, 7], 2), x - 1995)
        found = fit.predict(x + 5)
        assert_allclose(found[1, 7], right)
        assert np.isnan(found).any(axis=-1).sum() == 1
