"""Dask arrays give what NumPy arrays do, lazily, on threads and on a cluster of processes."""

import os
import time

import dask
import dask.array as da
import distributed
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lsq_xp as lsq
from lsq_xp._problem import leaves

pytestmark = pytest.mark.filterwarnings("ignore::lsq_xp.FitWarning")


def nothing_runs():
    return dask.config.set(scheduler=lambda *_, **__: pytest.fail("something was computed"))


def assert_same(lazy, right):
    for declared, own, other in zip(
        leaves(lazy), leaves(lazy.compute()), leaves(right), strict=True
    ):
        assert (declared.shape, declared.dtype) == (own.shape, own.dtype)
        assert_allclose(*np.broadcast_arrays(own, other), rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize(
    ("shape", "chunks"),
    [
        ((6, 20, 3), (2, -1, -1)), ((200, 4), (9, -1)), ((4, 50, 3), (3, 20, 2)),
        ((5, 400), (-1, 13)), ((4, 6, 90), (2, 4, 30)), ((9, 12), (4, 5)), ((1, 40, 3), (1, 7, 3)),
    ],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("kind", ["plain", "options", "path"])
def test_every_chunking(shape, chunks, kind):
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape)
    y, options = rng.normal(size=(*(4 if n == 1 else n for n in shape[:-2]), shape[-2])), {}
    if kind == "options":
        X[..., 1, 2], y = np.nan, np.stack([y, y * y], -1)
        options = {"weights": rng.uniform(1, 2, shape[-2]), "intercept": True, "nan_policy": "omit"}
        options["stats"] = shape[-1] < 20
    elif kind == "path":
        options = {"alpha": rng.uniform(1, 2, (2, *y.shape[:-1]))}
    lazy_X = da.from_array(X, chunks)
    with nothing_runs():
        fit = lsq.lstsq(lazy_X, da.from_array(y, 3), **options)
        fitted = fit.predict(lazy_X)
        assert "array of shape" in repr(fit)
    right = lsq.lstsq(X, y, **options)
    assert_same(fit, right)
    assert_allclose(fitted.compute(), right.predict(X), atol=1e-9)
    assert fit.ok.all().compute()


def decay(x, a, b):
    return a / (1 + b * x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, **o: lsq.polynomial_fit(x, y, 2, alpha=np.arange(4.0), **o),
        lambda x, y, **o: lsq.fourier_fit(x, y, 1, period=7, **o),
        lambda x, y, **o: lsq.basis_fit([np.sqrt, np.log], x, y, **o),
        lambda x, y, **o: lsq.exponential_fit(x, y, **o),
        lambda x, y, **o: lsq.power_fit(x, y, errors="multiplicative", **o),
        lambda x, y, **o: lsq.curve_fit(decay, x, y, [1, 1], bounds=(0, np.full((4, 2), 9)), **o),
    ],
    ids=["polynomial", "fourier", "basis", "exponential", "power", "curve"],
)
def test_curves_over_a_cube(function):
    x = np.arange(1.0, 13)
    y = decay(x, 5, 0.5)[:, None, None] + np.random.default_rng(0).uniform(0, 0.1, (12, 5, 4))
    y[3, 1, 2] = np.nan
    options = {"axis": 0, "nan_policy": "omit", "stats": True}
    with nothing_runs():
        fit = function(x, da.from_array(y, (5, 2, 3)), **options)
        fitted, last = fit.predict(x), fit.predict(12.0)
    right = function(x, y, **options)
    assert_same(fit, right)
    assert_allclose(fitted.compute(), right.predict(x), rtol=1e-7)
    assert_allclose(last.compute(), right.predict(x)[-1], rtol=1e-7)


def test_a_lazy_summary():
    X = np.random.default_rng(0).normal(size=(50, 3))
    with nothing_runs():
        total = lsq.summarize(da.from_array(X, 7), X @ [1, 2, 3])
    assert_allclose(total.compute().solve().coef, [1, 2, 3])


def test_the_rest_refuse_without_loading():
    X, y = da.ones((9, 2)), da.ones(9)
    calls = lambda: lsq.pinv(X), lambda: lsq.ridge_cv(X, y, [1]), lambda: lsq.kernel_ridge(X, y)
    for call in *calls, lambda: lsq.plan(X, y):
        with nothing_runs(), pytest.raises(TypeError, match="has not been loaded"):
            call()
    with nothing_runs(), pytest.raises(ValueError, match="does not go with X"):
        lsq.lstsq(X, y[:5])
    with nothing_runs(), pytest.raises(ValueError, match="unknown size"):
        lsq.lstsq(X[y > 0], y)


def dies_once(block, marker, block_id=None):
    if block_id[0] == 25 and not os.path.exists(marker):
        time.sleep(0.2)
        open(marker, "w").close()
        os._exit(1)
    return block


@pytest.mark.filterwarnings("default")  # the cluster's own, as it loses a worker and closes
def test_a_cluster_that_loses_a_worker(tmp_path):
    X = da.random.default_rng(0).normal(size=(40_000, 5), chunks=(1_000, 5))
    y, marker = X @ np.arange(5.0) + 7, str(tmp_path / "died")
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None,
            local_directory=str(tmp_path),
        ) as cluster,
        distributed.Client(cluster),
    ):  # fmt: skip
        fit = lsq.lstsq(X.map_blocks(dies_once, marker, meta=X), y, intercept=True).compute()
        wide = lsq.lstsq(X.T, np.arange(5.0)).predict(X.T).compute()
        trends = lsq.polynomial_fit(np.arange(5), X, 1).coef[-1].compute()
    assert os.path.exists(marker)
    assert_allclose(
        [*fit.coef, fit.intercept, *wide], [0, 1, 2, 3, 4, 7, 0, 1, 2, 3, 4], atol=1e-12
    )
    assert_allclose(trends, np.polyfit(np.arange(5), X[-1].compute(), 1)[::-1])
