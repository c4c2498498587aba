"""The accuracy contract, against mpmath."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from lsq_xp import Status
from tests import oracle

KINDS = ["geometric", "kahan", "one small", "one large"]
# The exponents of the largest condition number and of the largest unit that are tried.
REACH = {32: (4.5, 25), 64: (13, 200)}


def hard_problem(rng, shape, dtype, exponent, kind, residual, units):
    """A problem of condition 10**exponent, with units up to 10**±units on its scaled side."""
    X = oracle.design(rng, *shape, 10**exponent, kind, np.dtype(dtype).kind == "c")
    y = oracle.target(rng, X, residual)
    scale = 10 ** rng.uniform(-units, units, min(shape))
    X, y = (X * scale, y) if shape[0] >= shape[1] else (X * scale[:, None], y * scale)
    return X.astype(dtype), y.astype(dtype)


@st.composite
def problems(draw, shapes, dtype, extreme=True):
    exponents, units = REACH[np.finfo(dtype).bits]
    return hard_problem(
        np.random.default_rng(draw(st.integers(0, 2**32))),
        draw(shapes),
        dtype,
        draw(st.floats(0, exponents)),
        draw(st.sampled_from(KINDS)),
        draw(st.sampled_from([0, 1e-6, 1, 1e3])),
        draw(st.sampled_from([0, 4, units if extreme else 6])),
    )


def shapes_for(lib, tall):
    """A library that compiles for each shape gets one."""
    pairs = st.just((4, 13)) if lib.compiles else st.tuples(st.integers(2, 9), st.integers(10, 24))
    return pairs.map(lambda pair: pair[::-1] if tall else pair)


SIDES = pytest.mark.parametrize("tall", [True, False], ids=["tall", "wide"])


@SIDES
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128])
def test_plain_problems(lib, dtype, tall):
    @given(problems(shapes_for(lib, tall), dtype))
    def check(problem):
        fit = lib.lstsq(*problem)
        assert (fit.status, fit.coef.dtype) == (Status.OK, dtype)
        assert oracle.excess(*problem, fit.coef) <= 1

    check()


@SIDES
@pytest.mark.parametrize("method", ["primal", "dual"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_option_and_either_form(lib, dtype, method, tall):
    solved = []

    @given(
        problems(shapes_for(lib, tall), dtype, extreme=False),
        st.integers(-14, 4),
        st.sampled_from([0, 1, 100]),
    )
    def check(problem, power, offset):
        X, y = problem
        rng = np.random.default_rng(power + 14)
        X = (X + offset * np.abs(X).min(axis=0) * rng.normal(size=X.shape[1])).astype(dtype)
        weights = (10 ** rng.uniform(-2, 2, len(y))).astype(dtype)
        weights[0] *= len(y) < 3
        options = {
            "alpha": np.array((power > -12) * 10.0**power, dtype),
            "weights": weights,
            "intercept": True,
        }
        fit = lib.lstsq(X, y, method=method, **options)
        solved.append(fit.status == Status.OK)
        if solved[-1]:
            assert oracle.excess(X, y, fit.coef, fit.intercept, **options) <= 1
        else:
            assert (fit.status, options["alpha"]) == (Status.RANK_DEFICIENT, 0)

    check()
    assert np.mean(solved) > 0.6


@SIDES
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("intercept", [False, True])
def test_hard_problems_scattered_through_a_large_batch(lib, dtype, tall, intercept):
    rng, shape = np.random.default_rng(2), (14, 5) if tall else (5, 14)
    X, y = (
        rng.normal(size=(1003, *shape)).astype(dtype),
        rng.normal(size=(1003, shape[0])).astype(dtype),
    )
    easy = lib.lstsq(X, y, intercept=intercept)
    exponents, units = REACH[np.finfo(dtype).bits]
    hard = [0, *rng.choice(np.arange(1, 1002), 34, replace=False), 1002]
    for n, (i, exponent) in enumerate(zip(hard, np.linspace(0, exponents - 1, 36), strict=True)):
        unit = units * (n % 5 == 0) if tall or not intercept else 0
        X[i], y[i] = hard_problem(
            rng, shape, dtype, exponent, KINDS[n % 4], [0, 1, 100][n % 3], unit
        )

    fit = lib.lstsq(X, y, intercept=intercept)
    assert_array_equal(fit.status, Status.OK)
    for i in [*hard, 1, 500]:
        assert oracle.excess(X[i], y[i], fit.coef[i], fit.intercept[i], intercept=intercept) <= 1
    assert_array_equal(np.delete(fit.coef, hard, 0), np.delete(easy.coef, hard, 0))


@pytest.mark.parametrize(
    ("dtype", "k"), [(np.float32, 30), (np.float32, 3e3), (np.float64, 1e5), (np.float64, 1e10)]
)
@SIDES
def test_an_order_past_the_blocked_factorisation(lib, dtype, k, tall):
    """The exact answer is built in: integers below 2**24 multiply without rounding."""
    rng = np.random.default_rng(3)
    X = oracle.design(rng, 400, 130, k)
    bits = 12 if dtype == np.float32 and k < 100 else 16 if dtype == np.float32 else 42
    X = np.round(X / np.abs(X).max() * 2**bits)
    right = rng.integers(-1, 2, 130).astype(float)
    if not tall:
        X, right = X.T, X @ right
    y = np.array(X.astype(int).astype(object) @ right.astype(int).astype(object), float)
    fit = lib.lstsq(X.astype(dtype), y.astype(dtype))
    scale = np.linalg.norm(X, axis=0) if tall else 1
    assert fit.status == Status.OK
    bound = (
        30
        * np.finfo(dtype).eps
        * np.linalg.cond(X / scale if tall else X / np.linalg.norm(X, axis=1)[:, None])
    )
    assert np.linalg.norm(scale * (fit.coef - right)) <= bound * np.linalg.norm(scale * right)


@pytest.mark.parametrize(
    ("dtype", "k", "copies"),
    [
        (np.float32, 2, 10**6),
        (np.float32, 2e4, 10**5),
        (np.float64, 2, 10**5),
        (np.float64, 1e12, 10**4),
    ],
)
def test_repeating_the_rows_changes_nothing(lib, dtype, k, copies):
    X, y = hard_problem(np.random.default_rng(4), (10, 2), dtype, np.log10(k), "geometric", 1, 2)
    fit = lib.lstsq(np.tile(X, (copies, 1)), np.tile(y, copies))
    assert fit.status == Status.OK
    assert oracle.excess(X, y, fit.coef) <= 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "shape", [(500,), (300, 500), (20_000,), (16, 16_000), (600_000,)], ids=str
)
def test_equal_terms_whose_rounding_errors_add_up(lib, dtype, shape):
    low, high = dtype(0.1), dtype(0.7)
    y = np.broadcast_to(np.where(np.arange(shape[-1]) < shape[-1] // 2, low, high), shape)
    fit = lib.lstsq(np.full((*shape, 1), 0.3, dtype), y)
    right = (float(low) + float(high)) / 2 / float(dtype(0.3))
    assert_allclose(fit.coef, right, rtol=30 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("dtype", "unit"), [(np.float32, 2.0**83), (np.float64, 2.0**664)])
def test_a_unit_changes_only_its_own_results(lib, dtype, unit):
    rng = np.random.default_rng(5)
    X, y = rng.normal(size=(12, 3)).astype(dtype), rng.normal(size=12).astype(dtype)
    units, rtol = np.array([unit, 1, 1 / unit], dtype), 300 * np.finfo(dtype).eps
    plain = lib.lstsq(X, y, intercept=True, stats=True)
    fit = lib.lstsq(X * units, y, intercept=True, stats=True)
    assert_allclose(fit.coef * units, plain.coef, rtol=rtol)
    assert_allclose(fit.stats.stderr * units, plain.stats.stderr, rtol=rtol)
    for factor in units[::2]:
        fit = lib.lstsq(X, y * factor, intercept=True, stats=True)
        assert_allclose(fit.coef / factor, plain.coef, rtol=rtol)
        assert_allclose(
            [fit.stats.sigma / factor, fit.stats.r2], [plain.stats.sigma, plain.stats.r2], rtol=rtol
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_many_targets(lib, dtype):
    rng = np.random.default_rng(6)
    X = oracle.design(rng, 30, 3, 10 ** (REACH[np.finfo(dtype).bits][0] - 1))
    y = np.stack(
        [oracle.target(rng, X, residual) for residual in np.geomspace(1e-9, 10, 40)], axis=1
    )
    X, y, options = (
        X.astype(dtype),
        y.astype(dtype),
        {"weights": np.arange(30, dtype=dtype), "intercept": True},
    )
    fit = lib.lstsq(X, y, **options)
    for k in range(0, 40, 3):
        assert oracle.excess(X, y[:, k], fit.coef[:, k], fit.intercept[k], **options) <= 1


@pytest.mark.parametrize(("dtype", "unit"), [(np.float32, 1e9), (np.float64, 1e20)])
def test_wide_ridge_keeps_small_columns_beside_a_huge_one(lib, dtype, unit):
    rng = np.random.default_rng(7)
    X, y = (
        (rng.normal(size=(4, 9)) * np.r_[unit, np.ones(8)]).astype(dtype),
        rng.normal(size=4).astype(dtype),
    )
    fit = lib.lstsq(X, y, alpha=0.5)
    assert fit.status == Status.OK
    assert (
        oracle.excess(np.vstack([X, np.zeros((5, 9))]), np.r_[y, np.zeros(5)], fit.coef, alpha=0.5)
        <= 1
    )
