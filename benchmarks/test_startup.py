"""The first call: compiling the kernels, loading them from disk, and compiling under JAX."""

import os
import subprocess
import sys
import time

import jax
import pytest

from benchmarks.contenders import ours

FIRST_CALL = """
import time, numpy as np, lsq_xp as lsq
X = np.random.default_rng(0).normal(size={shape})
start = time.perf_counter()
assert {call}.ok.all()
print(time.perf_counter() - start)
"""


KERNELS = {
    "batch": ((10_000, 16, 3), "lsq.lstsq(X, X[..., 0])"),
    "sweep": ((1_000_000, 4), "lsq.lstsq(X, X[..., 0])"),
    "QR": ((10_000, 20), "lsq.summarize(X, X[..., 0]).solve()"),
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_kernels(record, tmp_path, kernel):
    shape, call = KERNELS[kernel]
    for name in "compiled", "cached":
        command = [sys.executable, "-c", FIRST_CALL.format(shape=shape, call=call)]
        printed = subprocess.check_output(
            command, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        )
        record("first call, s", f"{kernel}, {name}", "seconds", float(printed))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "shape", [(16, 3), (64, 8), (8, 64), (100, 13), (256, 16), (2_000, 500)], ids=str
)
def test_jax(record, shape, dtype):
    X, y = (jax.ShapeDtypeStruct((1_000, *own), dtype) for own in (shape, shape[:1]))
    jax.clear_caches()
    start = time.perf_counter()
    assert jax.jit(ours).lower(X, y).compile()
    record("JAX compilation, s", f"{shape} {dtype}", "seconds", time.perf_counter() - start)
