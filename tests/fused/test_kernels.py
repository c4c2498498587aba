"""The fused kernels against the portable ladder, on ragged sizes and with every option."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from lsq_xp._fused import batch_driver, sweep_design
from lsq_xp._solver import ladder
from tests.libraries import Numpy, by_route

NUMPY = Numpy()


@st.composite
def options_for(draw, rng, y):
    options = {"intercept": draw(st.booleans()), "stats": draw(st.booleans())}
    rows = y.shape[-2]
    if draw(st.booleans()):
        options["weights"] = rng.uniform(0.5, 2, y.shape[draw(st.booleans()) : -1])
        options["weights"][..., rng.integers(rows)] *= rows < 4
    if draw(st.booleans()):
        options["alpha"] = rng.uniform(0.5, 2, y.shape[draw(st.booleans()) : -2])
    if rows > 4 and draw(st.booleans()):
        options["nan_policy"] = "omit"
        y[np.arange(len(y)), rng.integers(rows, size=len(y)), -1] = np.nan
    return options


def compare(numpy, data, count, rows, columns, route, spied):
    rng = np.random.default_rng(data.draw(st.integers(0, 2**32)))
    dtype, targets = (
        data.draw(st.sampled_from([np.float32, np.float64])),
        data.draw(st.integers(1, 3)),
    )
    X = (rng.normal(size=(data.draw(st.sampled_from([1, count])), rows, columns)) + 1).astype(dtype)
    y = rng.normal(size=(count, rows, targets)).astype(dtype)
    options = data.draw(options_for(rng, y))
    options["stats"] &= rows >= columns

    with by_route("blocks"):
        portable = numpy.lstsq(X.astype(float), y.astype(float), **options)
    handed_back = AssertionError("an easy problem was handed back")
    with (
        by_route(route),
        mock.patch.object(*spied, wraps=getattr(*spied)) as kernel,
        mock.patch.object(ladder, "solve_qr", side_effect=handed_back),
    ):
        fused = numpy.lstsq(X, y, method="primal" if rows >= columns else "dual", **options)
    assert kernel.called
    assert_array_equal([fused.status, fused.rank], [portable.status, portable.rank])
    pairs = [(fused.coef, portable.coef), (fused.intercept, portable.intercept)]
    if options["stats"]:
        pairs += zip(vars(fused.stats).values(), vars(portable.stats).values(), strict=True)
    for found, right in pairs:
        if right is not None:
            assert found.dtype == dtype
            assert_allclose(found, right, rtol=1e-6 if dtype == np.float32 else 1e-9, atol=1e-11)


@settings(max_examples=150)
@given(
    data=st.data(),
    count=st.integers(1, 19),
    short=st.integers(1, 18),
    extra=st.integers(5, 140),
    tall=st.booleans(),
)
def test_batch_kernel(data, count, short, extra, tall):
    shape = (short + extra, short) if tall else (short + 1, short + extra)
    compare(NUMPY, data, count, *shape, "batch", (batch_driver, "solve"))


@settings(max_examples=80)
@given(
    data=st.data(),
    count=st.integers(1, 3),
    rows=st.integers(30, 3000) | st.just(140_003),
    columns=st.integers(1, 13),
)
def test_sweep_kernel(data, count, rows, columns):
    compare(NUMPY, data, count, rows, columns, "sweep", (sweep_design, "run_sweep"))


@pytest.mark.parametrize("shape", [(300, 9, 3), (100_000, 3)], ids=str)
@pytest.mark.parametrize(
    ("x_unit", "y_unit", "weight"),
    [(1e200, 1, 1), (1e-200, 1, 1), (1, 1e200, 1), (1, 1e-200, 1), (1, 1, 1e306), (1, 1, 1e-306)],
)
def test_squares_out_of_range_are_handed_back(numpy, shape, x_unit, y_unit, weight):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=shape) + 3, rng.normal(size=shape[:-1])
    plain = numpy.lstsq(X, y, intercept=True, stats=True)
    fit = numpy.lstsq(
        X * x_unit,
        y * y_unit,
        weights=np.full(shape[-2], float(weight)),
        intercept=True,
        stats=True,
    )
    assert_allclose(fit.coef * x_unit / y_unit, plain.coef, atol=1e-12)
    assert_allclose(fit.stats.stderr * x_unit / y_unit, plain.stats.stderr, rtol=1e-10)
