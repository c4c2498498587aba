"""The gradient with respect to X and y, beside that of lineax's QR."""

import os

import jax
import numpy as np
import pytest

from benchmarks.contenders import lineax_qr, mapped, on_jax, ours
from benchmarks.workloads import SMALL_BATCHES, Workload, arrays

pytestmark = pytest.mark.skipif(
    int(os.environ.get("PJRT_NPROC", os.cpu_count())) < 4,
    reason="lineax's gradient can deadlock jaxlib on so few threads: set PJRT_NPROC=4",
)


def gradient(solve):
    return jax.grad(lambda X, y: solve(X, y).sum(), (0, 1))


FUNCTIONS = {
    "ours": gradient(ours),
    "lineax": gradient(mapped(lineax_qr)),
    "floor": lambda X, y: (2 * X, 2 * y),  # it only writes arrays the size of the gradient
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    "workload", [Workload(s, k=k) for k in (3, 1e4) for s in SMALL_BATCHES[:5]], ids=str
)
def test_gradient(race, workload, name):
    X, y = arrays(workload)
    _, by_y = race("gradient, ms", workload, name, on_jax(FUNCTIONS[name])(X, y))
    right = 2 * y[-1] if name == "floor" else np.linalg.pinv(X[-1]).sum(axis=0)
    assert np.linalg.norm(by_y[-1] - right) < 1e-6 * np.linalg.norm(right)
