"""`lstsq` through each interface, beside the libraries and the bare normal equations."""

import numpy as np
import pytest

from benchmarks.contenders import CONTENDERS, ours
from benchmarks.workloads import CONDITIONS, LARGE, SMALL_BATCHES, Workload, arrays, check
from lsq_xp._calibration import fastest

QUICK = [(2_000, 16, 3), (2_000, 40)]


def pytest_generate_tests(metafunc):
    if metafunc.function is test_solve:
        quick = metafunc.config.getoption("quick")
        shapes = metafunc.config.getoption("shape") or (QUICK if quick else SMALL_BATCHES + LARGE)
        workloads = [Workload(s, *c) for c in CONDITIONS[: 1 if quick else None] for s in shapes]
        metafunc.parametrize("workload", workloads, ids=str, scope="module")


@pytest.fixture(scope="module")
def floor():
    """The larger of reading the data once, and of forming and factoring the Gram matrix, in ms."""
    long, square = np.ones((2**12, 2**14)), np.ones((1_500, 1_500))
    bandwidth = long.nbytes / fastest(lambda: long @ long[0], 0.3)
    rate = 1_500**3 / fastest(lambda: square @ square[::-1].copy(), 0.3)

    def milliseconds(X, y):
        order, length = sorted(X.shape[-2:])
        operations = X.size * (order + 1) / 2 + X.size / length * order**2 / 6
        return 1e3 * max((X.nbytes + y.nbytes) / bandwidth, operations * X.itemsize / 8 / rate)

    return milliseconds


@pytest.mark.parametrize("name", CONTENDERS)
def test_solve(race, record, floor, workload, name):
    X, y = arrays(workload)
    coef = race("lstsq, ms", workload, name, CONTENDERS[name](X, y))
    record("lstsq, ms", workload, "floor", floor(X, y))
    if name in ("numpy", "torch", "jit", "eager") or workload.dtype == "float64":
        check(workload, coef)  # in float32 the libraries cut the rank of a long design short


@pytest.mark.parametrize("name", ["numpy.linalg", "ours"])
@pytest.mark.parametrize("workload", [Workload((20, 3), *c) for c in CONDITIONS], ids=str)
def test_one_small_fit(race, workload, name):
    X, y = arrays(workload)
    call = (lambda: ours(X, y)) if name == "ours" else lambda: np.linalg.lstsq(X, y)[0]
    check(workload, race("one small fit, ms", workload, name, call))
