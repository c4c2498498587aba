"""The contract through the routes that share a design, and through the larger Gram matrix."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from lsq_xp import Status
from lsq_xp._backends.base import Backend
from tests import oracle
from tests.libraries import by_route

FORMS = pytest.mark.parametrize(
    ("shape", "method"), [((11, 7), "primal"), ((11, 7), "dual"), ((7, 11), "dual")], ids=str
)


def meets_the_contract(lib, route, shape, method, dtype):
    @given(
        seed=st.integers(0, 2**32),
        exponent=st.floats(0, 3),
        power=st.integers(-8, 3),
        offset=st.sampled_from([0, 1, 1e3]),
        spread=st.sampled_from([1, 4]),
    )
    def check(seed, exponent, power, offset, spread):
        rng, is_complex = np.random.default_rng(seed), np.dtype(dtype).kind == "c"
        X = oracle.design(rng, *shape, 10**exponent, is_complex=is_complex)
        X = X * 10 ** rng.uniform(0, spread - 1, (shape[0], 1)) + offset * rng.random(shape[1])
        X, y = X.astype(dtype), oracle.target(rng, X, rng.choice([0, 1, 100])).astype(dtype)
        real = np.finfo(dtype).dtype
        weights = (10 ** rng.uniform(-spread, 0, (3, shape[0]))).astype(real)
        weights[1, :2] = 0
        options = {"alpha": float(real.type(10.0**power)), "intercept": True}
        fit = lib.lstsq(X, y, weights=weights, method=method, **options)
        assert_array_equal(fit.status, Status.OK)
        for i in 0, 1:
            assert (
                oracle.excess(X, y, fit.coef[i], fit.intercept[i], weights=weights[i], **options)
                <= 1
            )

    with by_route(route):
        check()


@FORMS
def test_a_shared_design(lib, shape, method):
    meets_the_contract(lib, "shared", shape, method, np.float32 if lib.compiles else np.float64)


@FORMS
@pytest.mark.parametrize(
    ("route", "dtype"), [("batch", np.float64), ("shared", np.complex128), ("shared", np.float32)]
)
def test_the_kernel_and_other_dtypes(numpy, route, shape, method, dtype):
    meets_the_contract(numpy, route, shape, method, dtype)


@FORMS
@pytest.mark.parametrize("route", ["shared", "batch", "blocks"])
@pytest.mark.parametrize("intercept", [False, True])
def test_easy_problems_need_no_second_rung(numpy, route, shape, method, intercept):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=shape) + 5 * intercept, rng.normal(size=(20, shape[0], 2))
    options = {"weights": rng.uniform(0.5, 1, (20, shape[0])), "alpha": 0.1, "intercept": intercept}
    options["weights"][-1, 3] = 0
    with by_route(route), mock.patch.object(Backend, "redo", side_effect=AssertionError):
        fit = numpy.lstsq(X, y, method=method, **options)
    coef, level = oracle.reference(X, y[-1, :, 1], **options | {"weights": options["weights"][-1]})
    assert_allclose([*fit.coef[-1, :, 1], fit.intercept[-1, 1]], [*coef, level], atol=1e-12)


@FORMS
@pytest.mark.parametrize("route", ["shared", "batch"])
@pytest.mark.parametrize("junk", [np.nan, np.inf, 1e300, 1e20])
def test_a_bad_row_of_a_shared_design_spoils_only_those_who_use_it(
    numpy, route, shape, method, junk
):
    rng = np.random.default_rng(0)
    X, y, weights = rng.normal(size=shape), rng.normal(size=shape[0]), np.ones((2, shape[0]))
    X[0, 0], weights[0, 0] = junk, 0
    with by_route(route):
        fit = numpy.lstsq(X, y, weights=weights, alpha=1.0, intercept=True, method=method)
    assert_allclose(fit.coef[0], oracle.reference(X[1:], y[1:], alpha=1.0, intercept=True)[0])
    assert_array_equal(fit.status == Status.INVALID_DATA, [False, not np.isfinite(junk)])


@pytest.mark.parametrize("shape", [(30, 4), (4, 30)], ids=str)
def test_statistics_of_a_shared_design(numpy, shape):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(1, *shape)) + 2, rng.normal(size=(5, shape[0]))
    y[1, 2] = np.nan
    fits = []
    for route in "shared", "blocks":
        with by_route(route):
            fits.append(numpy.lstsq(X, y, alpha=3.0, intercept=True, stats=True, nan_policy="omit"))
    for name, value in vars(fits[0].stats).items():
        assert_allclose(value, getattr(fits[1].stats, name), atol=1e-12)


def test_a_shared_design_is_never_expanded(numpy):
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(40, 20_000)) + 0j, rng.random((30, 40))
    tracemalloc.start()
    fit = numpy.lstsq(X, X[:, 0], weights=weights, alpha=1.0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_array_equal(fit.status, Status.OK)
    assert peak < 8 * X.nbytes
