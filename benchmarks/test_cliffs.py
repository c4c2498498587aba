"""What options, hard problems and memory cost."""

import tracemalloc

import jax
import numpy as np
import pytest

import lsq_xp as lsq
from benchmarks.contenders import CONTENDERS, on_jax, ours
from benchmarks.workloads import Workload, arrays, check

pytestmark = pytest.mark.filterwarnings("ignore::lsq_xp.FitWarning")

SHAPES = [(100_000, 16, 3), (4_000, 256, 16), (20_000, 8, 64), (1_000_000, 16), (100_000, 200)]
OPTIONS = {
    "plain": lambda y: {},
    "weights": lambda y: {"weights": np.ones_like(y)},
    "intercept": lambda y: {"intercept": True},
    "ridge": lambda y: {"alpha": 1e-3},
    "omit": lambda y: {"nan_policy": "omit"},
    "stats": lambda y: {"stats": True},
}


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("workload", [Workload(s) for s in SHAPES], ids=str)
def test_options(race, workload, option):
    X, y = arrays(workload)
    options = OPTIONS[option](y)
    if option == "omit":
        y = np.where(np.arange(y.shape[-1]) % 10 == 0, np.nan, y)
    assert race("options, ms", workload, option, lambda: lsq.lstsq(X, y, **options)).ok.all()


def spoiled(X, which, closeness):
    """A copy in which these problems have two columns, and two rows, that nearly coincide."""
    X = X.copy()
    X[which, :, 0] = X[which, :, 1] + closeness * X[which, :, 0]
    X[which, 0] = X[which, 1] + closeness * X[which, 0]
    return X


HARDNESS = {"easy": 1, "ill-conditioned": 1e-10, "deficient": 0}


@pytest.mark.parametrize("hardness", HARDNESS)
@pytest.mark.parametrize("interface", ["numpy", "jit", "vmap"])
@pytest.mark.parametrize(
    "workload", [Workload(s) for s in [(100_000, 16, 3), (100_000, 64, 8)]], ids=str
)
def test_one_hard_problem(race, workload, interface, hardness):
    X, y = arrays(workload)
    prepare = on_jax(jax.vmap(ours)) if interface == "vmap" else CONTENDERS[interface]
    call = prepare(spoiled(X, 77, HARDNESS[hardness]), y)
    check(workload, race("one hard problem, ms", f"{workload} {interface}", hardness, call))


# SciPy's default driver raises on a batch whose computed ranks differ, so the deficient get gelsy.
@pytest.mark.parametrize(
    ("hardness", "name"),
    [
        ("ill-conditioned", "numpy"),
        ("ill-conditioned", "gelsd"),
        ("deficient", "numpy"),
        ("deficient", "gelsy"),
    ],
)
@pytest.mark.parametrize(
    "workload",
    [Workload(s) for s in [(20_000, 16, 3), (2_000, 256, 16), (10_000, 8, 64), (250, 512, 64)]],
    ids=str,
)
def test_only_hard_problems(race, workload, hardness, name):
    X, y = arrays(workload)
    call = CONTENDERS[name](spoiled(X, slice(None), HARDNESS[hardness]), y)
    assert np.isfinite(race("only hard problems, ms", f"{workload} {hardness}", name, call)).all()


@pytest.mark.parametrize(
    "workload",
    [Workload(s) for s in [*SHAPES, (500, 512, 64), (200, 50_000), (3_000, 1_500)]],
    ids=str,
)
def test_memory(record, workload):
    """Peak extra memory with weights and an intercept, as a share of the allowance."""
    X, y = arrays(workload)
    options = {"weights": np.ones_like(y), "intercept": True}
    lsq.lstsq(X, y, **options)
    tracemalloc.start()
    fit = lsq.lstsq(X, y, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert fit.ok.all()
    results = sum(a.nbytes for a in (fit.coef, fit.intercept, fit.rank, fit.status))
    allowance = (X.nbytes + 2 * y.nbytes) / 4 + min(X.shape[-2:]) ** 2 * X.itemsize + results
    record("memory, MB", workload, "allowance", allowance / 1e6)
    record("memory, MB", workload, "peak", peak / 1e6)
