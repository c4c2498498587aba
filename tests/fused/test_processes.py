"""Lazy imports, the cache of compiled code, threads and `fork`, each in a process of its own."""

import os
import shutil
import subprocess
import sys
import textwrap
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl
from numpy.testing import assert_array_equal

import lsq_xp as lsq
from lsq_xp import _threads

LARGE_FIT = """
import numpy as np, lsq_xp as lsq
X = np.random.default_rng(0).normal(size=(30_001, 12, 3))
def fit():
    return lsq.lstsq(X, X @ [1.0, 2, 3]).coef
assert np.allclose(fit(), [1, 2, 3])
"""


def run(*parts, cwd=None, **environment):
    code = "\n".join(map(textwrap.dedent, parts))
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | environment,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_a_small_fit_loads_no_heavy_library():
    loaded = run("""
        import sys, numpy as np, lsq_xp as lsq
        X = np.random.default_rng(0).normal(size=(5, 20, 3))
        lsq.lstsq(X[0], X[0, :, 0]), lsq.lstsq(X, X, stats=True).predict(X), lsq.pinv(X)
        print([name for name in ("numba", "jax", "torch", "cupy", "scipy") if name in sys.modules])
    """)
    assert loaded == "[]"


@pytest.mark.parametrize("writable", [True, False], ids=["user cache", "no cache"])
def test_an_install_that_cannot_be_written(tmp_path, writable):
    """A file stands where each folder would go, which stops even a superuser."""
    package = shutil.copytree(
        Path(lsq.__file__).parent, tmp_path / "lsq_xp", ignore=shutil.ignore_patterns("__pycache__")
    )
    (package / "_fused" / "__pycache__").touch()
    home = tmp_path / "home"
    home.mkdir() if writable else home.touch()
    hits = "from lsq_xp._fused.batch import solve_batch; print(len(solve_batch.stats.cache_hits))"
    environment = {"HOME": str(home), "XDG_CACHE_HOME": str(home), "NUMBA_CACHE_DIR": ""}
    assert run(LARGE_FIT, hits, cwd=tmp_path, **environment) == "0"
    if writable:
        assert run(LARGE_FIT, hits, cwd=tmp_path, **environment) == "1"


def test_a_processor_with_narrow_vectors(tmp_path):
    check = """
        from lsq_xp._fused.lanes import WIDTH
        tall = X.reshape(-1, 3)
        found = lsq.lstsq(tall, tall @ [1.0, 2, 3] + 4, intercept=True)
        print(WIDTH, np.allclose(found.coef, [1, 2, 3]))
    """
    assert (
        run(LARGE_FIT, check, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path)) == "2 True"
    )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_forked_child_can_fit():
    same = """
        import multiprocessing
        with multiprocessing.get_context("fork").Pool(2) as pool:
            jobs = [pool.apply_async(fit) for _ in range(4)]
            print(all((job.get(120) == fit()).all() for job in jobs))
    """
    assert run(LARGE_FIT, same) == "True"


@pytest.mark.parametrize("limit", ["OMP_NUM_THREADS", "NUMBA_NUM_THREADS"])
def test_a_thread_limit_in_the_environment(limit):
    assert (
        run(LARGE_FIT, "import threading; print(threading.active_count())", **{limit: "1"}) == "1"
    )


@pytest.mark.parametrize("shape", [(30_001, 12, 3), (700_001, 3)], ids=str)
def test_the_bits_do_not_depend_on_threads(shape):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=shape), rng.normal(size=shape[:-1])
    with threadpoolctl.threadpool_limits(1):
        assert _threads.allowed() == 1
        alone = lsq.lstsq(X, y, intercept=True).coef
    with ThreadPoolExecutor(6) as pool:
        for coef in pool.map(lambda _: lsq.lstsq(X, y, intercept=True).coef, range(12)):
            assert_array_equal(coef, alone)


def test_an_error_in_a_task_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        _threads.run(lambda: lambda n: 1 / n, range(-50, 50), most=4)


@pytest.mark.parametrize(
    "options", [{}, {"nan_policy": "omit"}, {"weights": np.ones((400, 3000))}], ids=list
)
def test_a_shared_design_is_not_expanded(options):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(1, 3000, 100)), rng.normal(size=(400, 3000))
    y[0, 0] = np.nan if "nan_policy" in options else 0
    lsq.lstsq(X, y[:8], nan_policy="omit")
    tracemalloc.start()
    with threadpoolctl.threadpool_limits(2):
        lsq.lstsq(X, y, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(y) * X.nbytes / 10
