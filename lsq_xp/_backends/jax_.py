"""JAX: everything is traced, and control flow is XLA's own."""

import contextlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array, Options, Problem, Solution, batch_shape, tree_map

T = TypeVar("T")


def backend_for(arrays: dict[str, Array]) -> Backend:
    return JAX


@cache
def _compiled(function: Callable[..., Any], static: int) -> Any:
    return jax.jit(function, static_argnums=range(static + 1))


class JaxBackend(Backend):
    piece = 2**62

    def asarray(self, value: Any, dtype: Any) -> Array:
        return (
            np.asarray(value, dtype) if isinstance(value, np.ndarray) else self.cast(value, dtype)
        )

    def default_bits(self) -> int:
        return 64 if jax.config.jax_enable_x64 else 32

    widest_bits = default_bits

    def multiply(self, a: Array, b: Array) -> Array:
        return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)

    def add_up(self, stack: Array) -> Array:
        return stack.sum(-3)

    def cholesky(self, a: Array) -> Array:
        return lax.linalg.cholesky(a, symmetrize_input=False)

    def invert_upper(self, a: Array) -> Array:
        identity = jnp.broadcast_to(self.eye(a.shape[-1], a.dtype), a.shape)
        return lax.linalg.triangular_solve(a, identity, left_side=True)

    def triangle(self, a: Array) -> Array:
        return jnp.linalg.qr(a, mode="r")

    def context(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def run(self, function: Callable[..., T], static: tuple[Any, ...], *arrays: Any) -> T:
        return _compiled(function, len(static))(self, *static, *arrays)  # type: ignore[no-any-return]

    def concrete(self, array: Array) -> bool:
        return not isinstance(array, jax.core.Tracer)

    def certainly(self, condition: Array) -> bool:
        return self.concrete(condition) and bool(condition.all())

    def repeat(self, body: Callable[[T], T], state: T, again: Callable[[T], Array], most: int) -> T:
        shapes = jax.eval_shape(body, state)
        state = jax.tree.map(lambda a, s: jnp.broadcast_to(a, s.shape), state, shapes)
        return lax.while_loop(
            lambda carry: (carry[0] < most) & again(carry[1]),
            lambda carry: (carry[0] + 1, body(carry[1])),
            (0, state),
        )[1]

    def in_pieces(self, solve: Callable[[Problem], T], problem: Problem, size: int) -> T:
        return solve(problem)

    def redo(self, mask: Array, solve: Callable[[Any], T], inputs: Any, results: T, size: int) -> T:
        def everything() -> T:
            return tree_map(partial(jnp.where, mask[..., None, None]), solve(inputs), results)

        return lax.cond(mask.any(), everything, lambda: results)

    def constant(self, array: Array) -> Array:
        return lax.stop_gradient(array)


JAX = JaxBackend(jnp, None)
