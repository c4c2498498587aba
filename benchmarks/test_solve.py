"""`lstsq` through each interface, beside the libraries and the bare normal equations."""

import numpy as np
import pytest

from benchmarks.contenders import CONTENDERS, ours
from benchmarks.workloads import (
    CONDITIONS,
    LARGE,
    SMALL_BATCHES,
    Workload,
    arrays,
    check,
    floor_seconds,
    gram_products,
)

QUICK = [(2_000, 16, 3), (2_000, 40)]


def pytest_generate_tests(metafunc):
    if metafunc.function is test_solve:
        quick = metafunc.config.getoption("quick")
        shapes = metafunc.config.getoption("shape") or (QUICK if quick else SMALL_BATCHES + LARGE)
        workloads = [Workload(s, *c) for c in CONDITIONS[: 1 if quick else None] for s in shapes]
        metafunc.parametrize("workload", workloads, ids=str, scope="module")


@pytest.mark.parametrize("name", CONTENDERS)
def test_solve(race, record, workload, name):
    X, y = arrays(workload)
    coef = race("lstsq, ms", workload, name, CONTENDERS[name](X, y))
    floor = floor_seconds(X.nbytes + y.nbytes, gram_products(X.shape), X.itemsize)
    record("lstsq, ms", workload, "floor", 1e3 * floor)
    if name in ("numpy", "torch", "jit", "eager") or workload.dtype == "float64":
        check(workload, coef)  # in float32 the libraries cut the rank of a long design short


@pytest.mark.parametrize("name", ["numpy.linalg", "ours"])
@pytest.mark.parametrize("workload", [Workload((20, 3), *c) for c in CONDITIONS], ids=str)
def test_one_small_fit(race, workload, name):
    X, y = arrays(workload)
    call = (lambda: ours(X, y)) if name == "ours" else lambda: np.linalg.lstsq(X, y)[0]
    check(workload, race("one small fit, ms", workload, name, call))
