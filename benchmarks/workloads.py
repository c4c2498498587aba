"""The problems that are timed, and the plainest way to solve them."""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from lsq_xp._calibration import fastest

SMALL_BATCHES = [
    (100_000, 16, 3), (50_000, 32, 4), (20_000, 64, 8), (4_000, 256, 16), (20_000, 8, 64),
    (150_000, 11, 2), (30_000, 45, 6), (9_000, 100, 11), (40_000, 5, 23),
]  # fmt: skip
LARGE = [
    (500, 512, 64), (1_000_000, 16), (100_000, 200), (200, 50_000), (3_000, 1_500),
    (150, 450, 110), (300_000, 45), (20, 400_000),
]  # fmt: skip
CONDITIONS = [("float64", 3), ("float64", 1e4), ("float32", 3), ("float32", 1e2)]


class Workload(NamedTuple):
    shape: tuple[int, ...]
    dtype: str = "float64"
    k: float = 3

    def __str__(self):
        return f"{'x'.join(map(str, self.shape))}-{self.dtype}-k{self.k:g}"


@lru_cache(maxsize=1)
def arrays(workload):
    """X, with singular values falling geometrically from 1 to 1/k, and a y that it nearly fits."""
    rng = np.random.default_rng(0)
    *batch, rows, columns = workload.shape
    short, long = sorted((rows, columns))
    X = rng.standard_normal((*batch, long, short))
    X = X @ np.linalg.inv(np.linalg.cholesky(X.mT @ X, upper=True))
    rotation = np.linalg.qr(rng.standard_normal((short, short)))[0]
    X = X @ (np.geomspace(1, 1 / workload.k, short)[:, None] * rotation)
    X = np.ascontiguousarray(X if rows >= columns else X.mT, workload.dtype)
    y = (X @ rng.standard_normal((*batch, columns, 1)))[..., 0]
    return X, (y + 0.01 * y.std() * rng.standard_normal(y.shape)).astype(workload.dtype)


@lru_cache(maxsize=1)
def last_answer(workload):
    X, y = arrays(workload)
    last = (-1,) * (X.ndim - 2)
    return np.linalg.lstsq(X[last].astype(float), y[last].astype(float))[0]


def check(workload, coef):
    """Every contender must get the last problem right, to what the bare equations can manage."""
    right = last_answer(workload)
    error = np.linalg.norm(
        np.from_dlpack(coef).reshape(-1, len(right))[-1] - right
    ) / np.linalg.norm(right)
    assert error < 300 * np.finfo(workload.dtype).eps * workload.k**2


def bare(xp):
    """The unsafe normal equations, or their dual."""

    def solve(X, y):
        if X.shape[-2] >= X.shape[-1]:
            return xp.linalg.solve(X.mT @ X, X.mT @ y[..., None])[..., 0]
        return (X.mT @ xp.linalg.solve(X @ X.mT, y[..., None]))[..., 0]

    return solve


def gram_products(shape):
    """The multiply-adds that form and factor the smaller Gram matrices."""
    order = min(shape[-2:])
    return np.prod(shape, dtype=float) * (order + 1) / 2 + np.prod(shape[:-2]) * order**3 / 6


@cache
def machine_rates():
    """Bytes, and float64 multiply-adds, a second."""
    long, square = np.ones((2**12, 2**14)), np.ones((1_500, 1_500))
    bandwidth = long.nbytes / fastest(lambda: long @ long[0], 0.3)
    return bandwidth, 1_500**3 / fastest(lambda: square @ square[::-1].copy(), 0.3)


def floor_seconds(size, products, item):
    """The larger of reading `size` bytes once, and of these multiply-adds at the rate of BLAS."""
    bandwidth, rate = machine_rates()
    return max(size / bandwidth, products * item / 8 / rate)
