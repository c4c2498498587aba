"""`lstsq` through each interface, beside the libraries and the bare normal equations."""

import numpy as np
import pytest

from benchmarks.contenders import CONTENDERS, ours
from benchmarks.workloads import CONDITIONS, LARGE, SMALL_BATCHES, Workload, arrays, check


@pytest.mark.parametrize("name", CONTENDERS)
@pytest.mark.parametrize(
    "workload", [Workload(s, *c) for c in CONDITIONS for s in SMALL_BATCHES + LARGE], ids=str
)
def test_solve(race, workload, name):
    size = "small batches" if workload.shape in SMALL_BATCHES else "large problems"
    coef = race(
        f"{size}, {workload.dtype}, ms", workload, name, CONTENDERS[name](*arrays(workload))
    )
    if name in ("numpy", "torch", "jit", "eager") or workload.dtype == "float64":
        check(workload, coef)  # in float32 the libraries cut the rank of a long design short


@pytest.mark.parametrize("name", ["numpy.linalg", "ours"])
@pytest.mark.parametrize("workload", [Workload((20, 3), *c) for c in CONDITIONS], ids=str)
def test_one_small_fit(race, workload, name):
    X, y = arrays(workload)
    call = (lambda: ours(X, y)) if name == "ours" else lambda: np.linalg.lstsq(X, y)[0]
    check(workload, race("one small fit, ms", workload, name, call))
