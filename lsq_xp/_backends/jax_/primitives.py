"""Types and linear algebra, in forms that JAX can differentiate and partition."""

import contextlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lsq_xp._backends.algebra import PRODUCT, RUN
from lsq_xp._backends.base import Backend
from lsq_xp._backends.device import DeviceBackend
from lsq_xp._cost.sizes import Traits
from lsq_xp._problem import Array

# From this order XLA's product sums in short runs itself. Below it, it may add term after term.
BLOCKED_PRODUCT = 20
# It adds those runs one after another, which the Gram rung forgives up to this length.
LONGEST_PRODUCT = 2**17
# The largest order that is factored entry by entry. Compilation grows as its cube.
LARGEST_CHOLESKY = 8
# On a CPU, this many sums side by side are faster as a product with ones.
MANY_SUMS = 2**10


class JaxPrimitives(Backend):
    # A Python loop over pieces would be unrolled, and XLA fuses most temporaries away.
    piece = 2**62
    compiles = True
    looks = False

    def traits(self) -> Traits:
        # A tracer has no device, so the plan is for the default one.
        kind: Any = "cpu" if jax.default_backend() == "cpu" else "gpu"
        # On a GPU, jaxlib forms the Q of each matrix of a stack by a call of its own.
        routes = self.routes if kind == "cpu" else DeviceBackend.routes
        return Traits("jax", kind, self.piece, routes, unrolled=LARGEST_CHOLESKY)

    def device_name(self) -> str:
        device = jax.local_devices()[0]
        return super().device_name() if device.platform == "cpu" else str(device.device_kind)

    def asarray(self, value: Any, dtype: Any) -> Array:
        if isinstance(value, np.ndarray):
            return np.asarray(value, dtype)
        return value if self.concrete(value) else self.cast(value, dtype)  # cast once compiled

    def indices(self, values: np.ndarray) -> Array:
        return jnp.asarray(values)

    def to_device(self, array: np.ndarray, dtype: Any) -> Array:
        return jnp.asarray(array, dtype)

    def wait(self, array: Array) -> None:
        array.block_until_ready()

    def default_bits(self) -> int:
        return 64 if jax.config.jax_enable_x64 else 32

    widest_bits = default_bits

    def memory(self) -> int:
        return int(
            (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or super().memory()
        )

    def shards(self, length: int) -> int:
        return math.gcd(length, jax.device_count())

    def diagonal(self, a: Array) -> Array:
        return a.real.reshape(*a.shape[:-2], -1, 1)[..., :: a.shape[-1] + 1, :]

    def multiply(self, a: Array, b: Array, axes: tuple[int, int] = PRODUCT) -> Array:
        # The axes are named because XLA would carry out a transposition. The precision is given on
        # every product because a `default_matmul_precision` context is lost under `grad(jit(f))`.
        left, right = "ik" if axes[0] == -1 else "ki", "kj" if axes[1] == -2 else "jk"
        return jnp.einsum(f"...{left},...{right}->...ij", a, b, precision=lax.Precision.HIGHEST)

    def run_length(self, length: int, preferred: int) -> int:
        """A divisor of the length if one is near, since XLA copies an array to slice it."""
        return next((n for n in range(preferred, preferred // 4, -1) if length % n == 0), preferred)

    def long_product(
        self, a: Array, b: Array, axes: tuple[int, int] = PRODUCT, run: int = RUN
    ) -> Array:
        length = a.shape[axes[0]]
        if axes == PRODUCT and b.shape[-1] == 1 and length >= 2 * run:
            return self.total(a * b.mT, -1)  # a stack of runs of rows would be a copy
        each = length // self.shards(length)
        if each == length or length < 2 * run:
            return super().long_product(a, b, axes, run)
        a, b = (self.in_runs(x, axis, each)[0] for x, axis in zip((a, b), axes, strict=True))
        return super().long_product(a, b, axes, run).sum(-3)

    def total(self, a: Array, axis: int = -2) -> Array:
        if axis == -1 and a.shape[-1] >= 2 * RUN:
            return self.total(a[..., None])[..., 0]
        each = a.shape[axis] // self.shards(a.shape[axis])
        if each == a.shape[axis] or a.shape[axis] < 2 * RUN:
            return super().total(a, axis)
        return super().total(self.in_runs(a, axis, each)[0], axis).sum(-3)

    def short_total(self, a: Array, axis: int) -> Array:
        if axis == -1 or a.shape[-1] < MANY_SUMS or self.traits().kind != "cpu":
            return super().short_total(a, axis)
        return self.multiply(jnp.ones((1, a.shape[-2]), a.dtype), a)

    def squares(self, a: Array, axis: int = -2) -> Array:
        return self.total(self.square(a), axis)

    def gram(self, a: Array, axis: int = -2) -> Array:
        if a.shape[-3 - axis] < BLOCKED_PRODUCT:
            return super().gram(a, axis)
        pair = (self.conj(a), a) if axis == -2 else (a, self.conj(a))
        return self.long_product(*pair, (axis, axis), LONGEST_PRODUCT // 2)

    def cholesky(self, a: Array) -> Array:
        return lax.linalg.cholesky(a, symmetrize_input=False)

    def invert_upper(self, a: Array) -> Array:
        identity = jnp.broadcast_to(self.eye(a.shape[-1], a.dtype), a.shape)
        return lax.linalg.triangular_solve(a, identity, left_side=True)

    def qr(self, a: Array) -> tuple[Array, Array]:
        # jaxlib deadlocks when every CPU thread is in a batched LAPACK call of its own. Making R
        # wait for Q keeps the calls of one fit in sequence.
        q, r = jnp.linalg.qr(a)
        return q, jnp.where(jnp.isnan(q[..., :1, :1]), jnp.nan, r)

    def triangle(self, a: Array) -> Array:
        return jnp.linalg.qr(a, mode="r")

    def context(self) -> contextlib.AbstractContextManager[Any]:
        return jax.ensure_compile_time_eval()

    def concrete(self, array: Array) -> bool:
        return not isinstance(array, jax.core.Tracer)

    def any_nonzero(self, array: Array) -> bool:
        return bool(array.any())

    def constant(self, array: Array) -> Array:
        return lax.stop_gradient(array)
