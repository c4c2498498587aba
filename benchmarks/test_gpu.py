"""CuPy arrays on a GPU, beside PyTorch, JAX, the bare equations and the memory's bandwidth.

`python -m tests.gpu` runs this. Times come from device events, and the data are many times the
size of the cache.
"""

import statistics

import cupy
import pytest

import lsq_xp as lsq
from benchmarks.workloads import CONDITIONS, Workload, bare

BATCHES = [(1_000_000, 32, 4), (250_000, 64, 8), (50_000, 256, 16)]
SINGLES = [(4_000_000, 16), (400_000, 200), (12_000, 6_000)]
# The libraries loop over a batch, so they get this share of it and their time is scaled up.
LIBRARY_SHARE = 50
BUDGET_MS = 150


def arrays(workload):
    rng = cupy.random.default_rng(0)
    columns = workload.shape[-1]
    rotation = cupy.linalg.qr(rng.standard_normal((columns, columns)))[0]
    mix = cupy.logspace(0, -1, columns)[:, None] ** cupy.log10(cupy.asarray(workload.k)) * rotation
    X = rng.standard_normal(workload.shape, dtype=workload.dtype).reshape(-1, columns)
    X = (X @ mix.astype(workload.dtype)).reshape(workload.shape)
    return X, X.sum(axis=-1)  # so every coefficient is one


def milliseconds(call):
    """The median time between two events. A library on another stream waits within `call`."""
    result, times = call(), []
    while len(times) < 2 or sum(times) < BUDGET_MS:
        start, stop = cupy.cuda.Event(), cupy.cuda.Event()
        cupy.cuda.Device().synchronize()
        start.record()
        call()
        stop.record()
        stop.synchronize()
        times.append(cupy.cuda.get_elapsed_time(start, stop))
    return statistics.median(times), result


def with_torch(solve):
    def prepare(X, y):
        torch = pytest.importorskip("torch")
        X, y = torch.from_dlpack(X), torch.from_dlpack(y)
        return lambda: solve(torch, X, y)

    return prepare


def with_jax(make):
    def prepare(X, y):
        jax = pytest.importorskip("jax")
        jax.config.update("jax_enable_x64", True)
        function, X, y = jax.jit(make(jax)), jax.numpy.from_dlpack(X), jax.numpy.from_dlpack(y)
        return lambda: function(X, y).block_until_ready()

    return prepare


def ours(X, y):
    return lsq.lstsq(X, y).coef


CONTENDERS = {
    "cupy": lambda X, y: lambda: ours(X, y),
    "bare": lambda X, y: lambda: bare(cupy)(X, y),
    "torch": with_torch(lambda torch, X, y: ours(X, y)),
    "jit": with_jax(lambda jax: ours),
    "torch.linalg": with_torch(lambda torch, X, y: torch.linalg.lstsq(X, y[..., None]).solution),
    "jnp.linalg": with_jax(lambda jax: jax.vmap(lambda X, y: jax.numpy.linalg.lstsq(X, y)[0])),
    "cupy.linalg": lambda X, y: lambda: cupy.linalg.lstsq(X, y, rcond=0)[0],
}
CASES = [
    (Workload(shape, *condition), name)
    for shapes, conditions, names in [
        (BATCHES, CONDITIONS, [name for name in CONTENDERS if name != "cupy.linalg"]),
        (SINGLES[:2], CONDITIONS[1::2], ["cupy", "bare", "cupy.linalg"]),
        (SINGLES[2:], CONDITIONS[3:], ["cupy", "bare"]),  # its SVD could use up the time
    ]
    for shape in shapes
    for condition in conditions
    for name in names
]


@pytest.fixture(scope="module")
def bytes_a_millisecond():
    """Read and written, by a copy of 1 GB."""
    source, target = cupy.ones((2, 2**27))
    return 2 * source.nbytes / milliseconds(lambda: cupy.copyto(target, source))[0]


@pytest.mark.parametrize(("workload", "name"), CASES, ids=str)
def test_solve(benchmark, record, bytes_a_millisecond, workload, name):
    X, y = arrays(workload)
    floor = (X.nbytes + y.nbytes) / bytes_a_millisecond
    share = LIBRARY_SHARE if X.ndim == 3 and name.endswith(".linalg") else 1
    call = CONTENDERS[name](X[: len(X) // share], y[: len(y) // share])
    time, coef = benchmark.pedantic(milliseconds, (call,))
    benchmark.extra_info.update(device_ms=time * share, floor_ms=floor, share_of_batch=1 / share)
    table = f"GPU {'batches' if X.ndim == 3 else 'single problems'}, ms"
    record(table, workload, name, time * share)
    record(table, workload, "floor", floor)
    error = float(abs(cupy.from_dlpack(coef) - 1).mean())
    assert error < 300 * cupy.finfo(X.dtype).eps * workload.k**2
