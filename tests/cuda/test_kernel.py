"""The CUDA kernel and the CuPy backend, on a GPU or on the stand-in with the emulated kernel."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import lsq_xp as lsq
from lsq_xp import Status
from lsq_xp._backends.device import DeviceBackend
from lsq_xp._cuda.source import arrange
from lsq_xp._solver import ladder
from tests import oracle
from tests.cuda import double
from tests.cuda.host_kernel import RawKernel
from tests.libraries import Numpy


@pytest.fixture
def gpu(lib):
    if not lib.name.startswith("cupy"):
        pytest.skip("it is about CuPy")
    return lib


@pytest.fixture
def emulated(gpu):
    if gpu.name != "cupy-double":
        pytest.skip("only the stand-in counts waits and reorders threads")
    return gpu


def no_second_rung():
    return mock.patch.object(ladder, "solve_qr", side_effect=AssertionError("it was handed back"))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("columns", [1, 2, 3, 4, 7, 12, 16, 17, 32])
def test_ragged_sizes_with_every_option(gpu, columns, dtype):
    @settings(max_examples=8)
    @given(st.integers(0, 2**32), st.lists(st.booleans(), min_size=6, max_size=6))
    def check(seed, flags):
        weighted, penalised, intercept, omit, shared, stats = flags
        rng = np.random.default_rng(seed)
        count, targets = rng.integers(1, 11), rng.integers(1, 4)
        rows = 3 * columns + 6 + rng.integers(0, 700 // (columns + 6))
        assert arrange(np.finfo(dtype).bits, rows, columns, targets + 1)
        X = rng.normal(size=(1 if shared else count, rows, columns)) + intercept
        y = rng.normal(size=(count, rows, targets))
        options = {
            "intercept": intercept,
            "stats": stats,
            "nan_policy": "omit" if omit else "propagate",
        }
        if weighted or shared:
            options["weights"] = rng.uniform(0.5, 2, (count, rows)) * (np.arange(rows) != 3)
        if penalised:
            options["alpha"] = rng.uniform(0.5, 2, count)
        if omit:
            X[0, 1, -1] = y[-1, 2, 0] = np.nan
        X, y = X.astype(dtype), y.astype(dtype)
        with no_second_rung(), mock.patch.object(ladder, "solve_gram", side_effect=AssertionError):
            fit = gpu.lstsq(X, y, **options)
        right, atol = Numpy().lstsq(X, y, **options), 100 * np.finfo(dtype).eps
        assert_array_equal([fit.status, fit.rank], [right.status, right.rank])
        assert_allclose(fit.coef, right.coef, atol=atol)
        assert_allclose(fit.intercept, right.intercept, atol=atol * columns)
        if stats:
            assert_allclose(fit.stats.stderr, right.stats.stderr, rtol=10 * atol)

    check()


@pytest.mark.parametrize(("dtype", "k"), [(np.float32, 1e2), (np.float64, 1e4)])
@pytest.mark.parametrize("shape", [(32, 4), (64, 8), (256, 16)], ids=str)
def test_ordinary_conditioning_stays_on_the_chip(gpu, shape, dtype, k):
    rng = np.random.default_rng(0)
    X = np.stack([oracle.design(rng, *shape, k) for _ in range(9)]).astype(dtype)
    y = np.stack([oracle.target(rng, a, 0.1) for a in X]).astype(dtype)
    assert arrange(np.finfo(dtype).bits, *shape, 1)
    with no_second_rung():
        assert oracle.excess(X[-1], y[-1], gpu.lstsq(X, y).coef[-1]) <= 1


def test_strided_inputs_are_read_where_they_lie(gpu):
    rng = np.random.default_rng(1)
    X, y = rng.normal(size=(6, 22, 5)), rng.normal(size=(11, 5))
    with gpu.current():
        views = gpu.xp.permute_dims(gpu.array(X), (2, 1, 0))[:, ::-2, 1:5], gpu.array(y).mT
    assert_allclose(gpu.host(lsq.lstsq(*views).coef), lsq.lstsq(X.T[:, ::-2, 1:5], y.T).coef)


def test_a_batch_beyond_the_grid_and_the_size_of_a_piece(gpu):
    rng = np.random.default_rng(2)
    for shape in (101, 9, 4), (101, 4, 9):
        X, y = rng.normal(size=shape), rng.normal(size=shape[:-1])
        X[::7, 0], X[::7, :, 0] = 0, 0
        right = Numpy().lstsq(X, y, stats=True)
        with (
            mock.patch("lsq_xp._cuda.launch.MOST_BLOCKS", 2),
            mock.patch.object(DeviceBackend, "piece", 600),
        ):
            assert_allclose(gpu.lstsq(X, y).coef, right.coef, atol=1e-13)
            assert_allclose(gpu.lstsq(X, y, stats=True).stats.stderr, right.stats.stderr)


def test_offsets_past_two_to_the_31(emulated, tmp_path):
    """A sparse file gives the address range without the memory."""
    whole = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(3, 2**31 + 8))
    whole[:, :8] = np.random.default_rng(3).normal(size=(3, 8))
    X = np.asarray(whole[:, :8]).reshape(3, 4, 2)
    fit = lsq.lstsq(double.ndarray(X, 1), emulated.array(X @ np.float32([1, 2])))
    assert X.strides[0] > 4 * 2**31
    assert_allclose(emulated.host(fit.coef), [[1, 2]] * 3, rtol=1e-5)


@pytest.mark.parametrize("shape", [(70, 9, 3), (5, 100, 7), (3, 256, 16), (2, 600, 1)], ids=str)
def test_no_result_depends_on_the_order_of_threads(emulated, shape):
    rng = np.random.default_rng(4)
    X, y = rng.normal(size=shape), rng.normal(size=(*shape[:-1], 2))
    for options in {}, {"intercept": True, "weights": y[..., 0] ** 2, "stats": True}:
        with no_second_rung(), mock.patch("lsq_xp._cuda.launch.MOST_BLOCKS", 1):
            forward = emulated.lstsq(X, y, **options)
            with mock.patch.object(RawKernel, "reversed", True):
                backward = emulated.lstsq(X, y, **options)
        assert_array_equal(forward.coef, backward.coef)
        assert_array_equal(forward.intercept, backward.intercept)


@pytest.mark.parametrize(
    ("shape", "targets"), [((9, 3), 1), ((9, 3), 50), ((3, 9), 1), ((90, 40), 2)], ids=str
)
@pytest.mark.parametrize(
    "options",
    [{}, {"intercept": True, "stats": True, "alpha": 1.0, "nan_policy": "omit"}],
    ids=["plain", "options"],
)
def test_one_wait_and_no_loop_over_problems_or_targets(emulated, shape, targets, options):
    rng, calls = np.random.default_rng(5), []
    for count, many in (2, targets), (5, targets if targets < 9 else 2 * targets):
        X, y = (
            emulated.array(rng.normal(size=(count, *shape))),
            emulated.array(rng.normal(size=(count, shape[0], many))),
        )
        double.STATE.waits = double.STATE.calls = 0
        lsq.lstsq(X, y, **options)
        assert double.STATE.waits == 1
        calls.append(double.STATE.calls)
    assert calls[0] == calls[1]


def test_bad_data_costs_no_second_wait(emulated):
    X = np.random.default_rng(6).normal(size=(4, 9, 3))
    X[1, 0, 0], double.STATE.waits = np.nan, 0
    assert_array_equal(emulated.lstsq(X, X[..., 1]).status, [0, Status.INVALID_DATA, 0, 0])
    assert double.STATE.waits == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
@pytest.mark.parametrize("shape", [(3, 50, 35), (3, 36, 50), (1, 50, 35)], ids=str)
def test_deficient_stacks_past_the_batched_svd(gpu, shape, dtype):
    rng, is_complex = np.random.default_rng(7), dtype == np.complex128
    X = oracle.gaussian(rng, (*shape[:2], 30), is_complex) @ oracle.gaussian(
        rng, (30, shape[2]), is_complex
    )
    y = rng.normal(size=shape[:2])
    fit = gpu.lstsq(X.astype(dtype), y.astype(dtype))
    assert_array_equal(fit.rank, 30)
    assert_allclose(
        fit.coef,
        (np.linalg.pinv(X, rtol=1e-10) @ y[..., None])[..., 0],
        atol=300 * np.finfo(dtype).eps,
    )


def test_a_real_batch_past_two_to_the_31_elements(gpu):
    if gpu.name != "cupy" or gpu.xp.cuda.Device().mem_info[0] < 20 * 2**30:
        pytest.skip("it needs a GPU with 20 GB free")
    cupy = gpu.xp
    X = cupy.random.default_rng(0).standard_normal((2**24 + 3, 32, 4), dtype=cupy.float32)
    with cupy.cuda.Stream():
        cupy.cuda.Device().synchronize()
        coef = lsq.lstsq(X, X[..., 0] + 2 * X[..., 3]).coef
        assert float(cupy.abs(coef - cupy.array([1, 0, 0, 2], cupy.float32)).max()) < 1e-5
