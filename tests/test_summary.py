"""Summaries against `lstsq` on all the rows."""

import pickle
import tracemalloc
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import lsq_xp as lsq
from lsq_xp._problem import leaves
from tests import oracle
from tests.conftest import needs
from tests.test_nist import digits, read

pytestmark = pytest.mark.filterwarnings("ignore::lsq_xp.FitWarning")


def in_chunks(X, y, size, convert=np.asarray):
    return sum(
        lsq.summarize(convert(X[i : i + size]), convert(y[i : i + size]))
        for i in range(0, len(X), size)
    )


def test_timestamps(lib):
    total = in_chunks(1e8 + np.arange(4.0)[:, None], np.array([1.0, 3, 5, 8]), 2, lib.array)
    fit = total.solve(alpha=1, intercept=True)
    assert_allclose(
        [lib.host(fit.intercept), *lib.host(fit.coef)], [-4599999967 / 24, 23 / 12], rtol=1e-14
    )


def test_longley_three_rows_at_a_time(lib, shared):
    case, X, y, _ = read(shared, "Longley")
    fit = in_chunks(X, y, 3, lib.array).solve(stats=True)
    assert digits(lib.host(fit.coef), case["certified"]) >= 10
    assert_allclose(lib.host(fit.stats.stderr), case["certified_sd"], rtol=1e-8)


@given(
    seed=st.integers(0, 999),
    rows=st.integers(2, 30),
    columns=st.integers(1, 6),
    targets=st.sampled_from([(), (2,), (9,)]),
    shared=st.booleans(),
    omit=st.booleans(),
    intercept=st.booleans(),
    alpha=st.sampled_from([0.0, 0.5, np.array([[0.1], [3]])]),
    is_complex=st.booleans(),
)
def test_any_chunks_in_any_order(
    seed, rows, columns, targets, shared, omit, intercept, alpha, is_complex
):
    rng = np.random.default_rng(seed)
    X = oracle.gaussian(rng, (1 if shared else 3, rows, columns), is_complex) + 2
    y, weights = rng.normal(size=(3, rows, *targets)), rng.uniform(0.5, 2, rows)
    y[(1, 0, *(0 for _ in targets))] = np.nan
    policy = "omit" if omit else "propagate"
    parts = [
        lsq.summarize(X[:, own], y[:, own], weights=weights[own], nan_policy=policy)
        for own in np.split(rng.permutation(rows), np.sort(rng.integers(rows + 1, size=3)))
    ]
    options = {"alpha": alpha, "intercept": intercept, "stats": True}
    found = pickle.loads(pickle.dumps(parts[3] + parts[1] + (parts[0] + parts[2]))).solve(**options)
    right = lsq.lstsq(X, y, weights=weights, nan_policy=policy, **options)
    for own, other in zip(leaves(found), leaves(right), strict=True):
        assert_allclose(own, other, rtol=1e-7, atol=1e-9, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("k", [1e2, 1e4])
def test_the_contract(lib, dtype, k):
    rng = np.random.default_rng(0)
    X = oracle.design(rng, 60, 5, k).astype(dtype)
    y = oracle.target(rng, X.astype(float), 1e-3).astype(dtype)
    coef = lib.host(in_chunks(X, y, 10, lib.array).solve().coef)
    assert (coef.dtype, oracle.excess(X, y, coef) <= 1) == (dtype, True)


@pytest.mark.parametrize("intercept", [False, True])
def test_dependent_columns_after_thousands_of_additions(intercept):
    jax = needs("jax")
    rng = np.random.default_rng(0)
    g = rng.integers(2, size=(20_000, 4))
    X, y = (
        np.stack([g**0, g, 1 - g], -1)[..., intercept:].astype(float),
        g + rng.normal(size=g.shape),
    )
    with jax.enable_x64(True):
        start = lsq.summarize(jax.numpy.asarray(X[0, :0]), y[0, :0])
        total, _ = jax.lax.scan(
            lambda total, chunk: (total + lsq.summarize(*chunk), None), start, (X, y)
        )
        fit = total.solve(intercept=intercept)
    right = lsq.lstsq(X.reshape(g.size, -1), y.ravel(), intercept=intercept)
    assert_array_equal([fit.rank, fit.status], [right.rank, right.status])
    assert_allclose(fit.coef, right.coef, atol=1e-11)


def test_a_mapped_array_ten_times_a_cap(tmp_path):
    X = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", float, (3_200_000, 16))
    X[:] = np.random.default_rng(0).random((3_200, 16))[np.arange(len(X)) % 3_200]
    y = X @ np.arange(16) + 3
    lsq.lstsq(X[:400_000], y[:400_000])  # which loads the kernels
    for fit in (
        lambda: lsq.summarize(X, y).solve(intercept=True),
        lambda: lsq.lstsq(X, y, intercept=True),
    ):
        tracemalloc.start()
        coef = fit().coef
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < X.nbytes / 10
        assert_allclose(coef, np.arange(16), atol=1e-10)


def test_refusals():
    two, three = (lsq.summarize(np.eye(n), np.ones(n)) for n in (2, 3))
    with pytest.raises(ValueError, match="of 2 columns and of 3 columns"):
        two + three
    with pytest.raises(ValueError, match="spoils 1"):
        lsq.summarize([[np.nan]], [1], nan_policy="raise")
    with warnings.catch_warnings(action="error"), pytest.raises(lsq.FitWarning, match="NO_DATA"):
        lsq.summarize(np.empty((0, 2)), []).solve()
    torch = needs("torch")
    with pytest.raises(TypeError, match="cannot be differentiated"):
        lsq.summarize(torch.eye(2, requires_grad=True), torch.ones(2))


@pytest.mark.parametrize("kind", ["geometric", "one small", "kahan"])
@pytest.mark.parametrize("k", [3, 1e2, 1e4, 1e8])
@pytest.mark.parametrize(("residual", "alpha"), [(0, 0.0), (1e-2, 0.0), (1e-2, 1e-3)])
def test_long_chunks_keep_the_contract(kind, k, residual, alpha):
    rng = np.random.default_rng(0)
    X = oracle.design(rng, 400, 4, k, kind)
    y = oracle.target(rng, X, residual)
    assert oracle.excess(X, y, in_chunks(X, y, 200).solve(alpha=alpha).coef, alpha=alpha) <= 1
