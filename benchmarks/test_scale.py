"""Dask beside its own `lstsq`, and the estimators beside scikit-learn's."""

import tracemalloc

import dask.array as da
import numpy as np
import pytest
from sklearn import kernel_ridge, linear_model

import lsq_xp as lsq
from benchmarks.test_models import regression
from lsq_xp import sklearn as estimators


def chunked(rows):
    X = da.random.default_rng(0).normal(size=(rows, 50), chunks=(100_000, 50))
    return X, X @ np.arange(50.0)


@pytest.mark.parametrize("name", ["numpy", "peer"])
def test_dask(race, name):
    X, y = (array.persist() for array in chunked(4_000_000))
    lazy = lsq.lstsq(X, y).coef if name == "numpy" else da.linalg.lstsq(X, y)[0]
    coef = race("Dask, ms", "4000000x50", name, lazy.compute)
    np.testing.assert_allclose(coef, np.arange(50), atol=1e-10)


@pytest.mark.parametrize("rows", [1_000_000, 10_000_000])
def test_dask_memory(record, rows):
    coef = lsq.lstsq(*chunked(rows)).coef
    tracemalloc.start()
    np.testing.assert_allclose(coef.compute(), np.arange(50), atol=1e-10)
    record(
        "peak memory, MB",
        "Dask, 50 columns",
        f"{rows:.0e}",
        tracemalloc.get_traced_memory()[1] / 1e6,
    )
    tracemalloc.stop()


@pytest.mark.parametrize("name", ["numpy", "peer"])
@pytest.mark.parametrize("size", ["tall", "wide", "small"])
@pytest.mark.parametrize("kind", estimators.__all__)
def test_estimator(race, kind, size, name):
    shape = {"tall": (100_000, 100), "wide": (500, 20_000), "small": (100, 5)}[size]
    if kind == "KernelRidge" and size == "tall":
        shape = 5_000, 100
    X, y = regression(*shape, 1)
    peer = kernel_ridge if kind == "KernelRidge" else linear_model
    model, other = (getattr(m, kind)() for m in (estimators, peer)[:: 1 if name == "numpy" else -1])
    race("estimators, ms", f"{kind} {shape}", name, lambda: model.fit(X, y[:, 0]))
    if name == "numpy":
        np.testing.assert_allclose(
            model.predict(X[:9]), other.fit(X, y[:, 0]).predict(X[:9]), atol=1e-7
        )
