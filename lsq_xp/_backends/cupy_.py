"""CuPy: only its calls that are truly batched, on the arrays' device and the current stream."""

import contextlib
import math
import os
from collections.abc import Iterator
from functools import cache
from typing import Any

import cupy
import cupyx
import numpy as np
from cupyx.scipy.linalg import solve_triangular

from lsq_xp._backends.algebra import PRODUCT
from lsq_xp._backends.base import Backend
from lsq_xp._backends.device import DeviceBackend, is_single, like
from lsq_xp._cost.sizes import Sizes
from lsq_xp._cost.work import cuda_arrangement
from lsq_xp._cuda import launch
from lsq_xp._problem import Array, Options, Problem, Solution
from lsq_xp._solver.design import Design
from lsq_xp._solver.measure import measure, with_constant_target

# CuPy reads this once too, at its first float32 product. Such products then keep ten bits.
TF32 = os.environ.get("CUPY_TF32", "0") not in ("", "0")


def backend_for(arrays: dict[str, Array]) -> Backend:
    return CupyBackend.on_device_of(cupy, arrays)


@cache
def _card(index: int) -> str:
    return str(cupy.cuda.runtime.getDeviceProperties(index)["name"].decode())


class CupyBackend(DeviceBackend):
    routes = *DeviceBackend.routes, "cuda"

    def device_name(self) -> str:
        return _card(self.device.id)

    def asarray(self, value: Any, dtype: Any) -> Array:
        with self.device:
            if isinstance(value, np.ndarray):
                return cupy.asarray(np.array(value, dtype, order="C"))
            return self.cast(value, dtype)

    def indices(self, values: np.ndarray) -> Array:
        return cupy.asarray(values)

    def is_complex(self, dtype: Any) -> bool:
        return bool(np.dtype(dtype).kind == "c")

    def describe(self, dtype: Any) -> tuple[bool, int | None]:
        is_complex = self.is_complex(dtype)
        return is_complex, None if dtype.kind in "biu" else dtype.itemsize * (
            4 if is_complex else 8
        )

    def default_bits(self) -> int:
        return 64

    widest_bits = default_bits

    def remainder(self, a: Array, b: Array) -> Array:
        return cupy.fmod(a, b)  # `cupy.remainder` multiplies back a rounded quotient

    def full(self, shape: tuple[int, ...], value: Any, dtype: Any) -> Array:
        return cupy.full(shape, value, dtype=dtype)

    def eye(self, order: int, dtype: Any) -> Array:
        return cupy.eye(order, dtype=dtype)

    def arange(self, count: int) -> Array:
        return cupy.arange(count)

    def memory(self) -> int:
        return int(self.device.mem_info[1])

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        with self.device, cupyx.errstate(linalg="ignore"):
            yield

    def multiply(self, a: Array, b: Array, axes: tuple[int, int] = PRODUCT) -> Array:
        dtype = np.promote_types(a.dtype, b.dtype)
        working = np.promote_types(dtype, np.float64) if TF32 else dtype
        # A stack may be copied to be transposed, and a plain matrix is not.
        left, right = (
            cupy.reshape(x, x.shape[-2:]) if is_single(a) and is_single(b) else x for x in (a, b)
        )
        product = self.cast(
            super().multiply(self.cast(left, working), self.cast(right, working), axes), dtype
        )
        return product if product.ndim > 2 else like(cupy, product, max(a, b, key=lambda x: x.ndim))

    def diagonal(self, a: Array) -> Array:
        return cupy.real(cupy.diagonal(a, axis1=-2, axis2=-1))[..., None] + 0.0

    def cholesky(self, a: Array) -> Array:
        lower = like(cupy, cupy.linalg.cholesky(_plain(a)), a)
        # A failure is not reported, and need not leave NaN. A row of a true factor has the norm of
        # its diagonal entry, which the row that failed has overshot.
        diagonal, slack = self.diagonal(a), 4 * (a.shape[-1] + 1) * float(cupy.finfo(a.dtype).eps)
        sound = (cupy.abs(self.row_squares(lower) - diagonal) <= slack * diagonal) & (
            self.diagonal(lower) > 0
        )
        return cupy.where(cupy.all(sound, axis=-2, keepdims=True), lower, math.nan)

    def invert_upper(self, a: Array) -> Array:
        upper = _plain(a)
        return like(
            cupy,
            solve_triangular(upper, cupy.broadcast_to(self.eye(a.shape[-1], a.dtype), upper.shape)),
            a,
        )

    def fused(self, options: Options, problem: Problem) -> Solution:
        sizes = Sizes.of(options, problem, False)
        arrangement = cuda_arrangement(sizes)
        assert arrangement is not None
        if not options.measure:
            return launch.solve(options, problem, arrangement)

        def measured(piece: Problem) -> Solution:
            piece = with_constant_target(self, options, piece)
            return measure(
                Design(self, options, piece, options.bits),
                launch.solve(options, piece, arrangement),
            )

        return self.in_pieces(measured, problem, self.piece // sizes.held("cuda", "primal"))


def _plain(a: Array) -> Array:
    return cupy.reshape(a, a.shape[-2:]) if is_single(a) else a
