"""How the solver meets `jit`, `vmap`, differentiation and explicit sharding."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from lsq_xp._backends.base import Callback
from lsq_xp._backends.jax_.control import Control
from lsq_xp._backends.jax_.sharding import Core, automatic
from lsq_xp._backends.jax_.unrolled import Unrolled
from lsq_xp._layout import solve_mapped
from lsq_xp._problem import Array, Options, Problem, Solution, tree_map
from lsq_xp._solver.derivative import tangents

T = TypeVar("T")
Solver = Callable[..., Solution]

# On a CPU each program holds some 600 memory maps, and XLA aborts at Linux's limit of 65,530.
MOST_PROGRAMS = 32


@contextlib.contextmanager
def _lenient() -> Iterator[None]:
    """The solver broadcasts and mixes types freely, whatever its caller allows itself."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


class JaxBackend(Control):
    automatic = True

    def run(
        self, function: Callable[..., T], static: tuple[Any, ...], core: Core, *arrays: Any
    ) -> T:
        if any(isinstance(own, Callback) and own.traced for own in static):
            return _compiled.__wrapped__(function, static, core, None)(*arrays)  # keep no tracer
        types = tree_map(lambda a: (a.shape, a.dtype), arrays)
        return _compiled(function, static, core, types)(*arrays)

    def for_first_rung(self) -> Control:
        return _Forward(jnp, None)

    def differentiates(self, arrays: tuple[Array | None, ...]) -> bool:
        return True

    def with_derivative(self, value: T, surrogate: Callable[..., T], *arrays: Any) -> T:
        graft = jax.custom_jvp(lambda value, arrays: value)

        @graft.defjvp
        def _(primals: Any, changes: Any) -> tuple[T, T]:
            with _lenient():
                found = jax.jvp(surrogate, primals[1], changes[1])[1]
            return graft(*primals), found

        return graft(value, arrays)

    def slope(self, function: Callable[[Array], Array], point: Array) -> Array:
        return jax.jvp(function, (point,), (jnp.ones_like(point),))[1]

    def callback(self, function: Callable[..., Any], *examples: Any) -> Callback:
        # A function's identity misses a change in what it closes over, and a lambda is a new
        # function each time. What it computes is the key.
        shapes = tree_map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), examples)
        with _lenient():
            traced = jax.make_jaxpr(lambda *arguments: function(*arguments))(*shapes)
        if not all(map(self.concrete, traced.consts)):
            return Callback(function, traced=True)
        digest = hashlib.sha256(str(traced).encode())
        for constant in traced.consts:
            digest.update(np.asarray(constant).tobytes())
        return Callback(function, (getattr(function, "__code__", function), digest.digest()))

    def differentiable(self, solve: Solver, options: Options, problem: Problem) -> Solution:
        return _differentiable(solve, options, problem)


class _Forward(Unrolled, Control):
    """The backend inside the derivative rule."""

    def for_rare_work(self) -> Control:
        return JAX


JAX = JaxBackend(jnp, None)


@lru_cache(MOST_PROGRAMS)
def _compiled(function: Callable[..., Any], static: tuple[Any, ...], core: Core, types: Any) -> Any:
    """One function for each set of `types`, so that dropping it frees its program."""

    def lsq_xp(*arrays: Any) -> Any:
        with _lenient():
            return automatic(partial(function, JAX, *static), core, *arrays)

    return jax.jit(lsq_xp)


@cache
def _batchable(solve: Solver, options: Options) -> Any:
    """The solver, with `vmap` adding a batch axis to its problem.

    Mapped like any other function it would take every rung for every problem, since `vmap` turns a
    branch into a selection.
    """

    @jax.custom_batching.custom_vmap
    def batchable(problem: Problem) -> Solution:
        with _lenient():
            return solve(JAX.for_first_rung(), options, problem)

    @batchable.def_vmap
    def _(size: int, mapped: list[Problem], problem: Problem) -> tuple[Solution, Solution]:
        problem = tree_map(lambda a, own: a if own else a[None], problem, mapped[0])
        solution = solve_mapped(jnp, batchable, options, problem)
        batched = tree_map(lambda a: len(a) == size, solution)
        return tree_map(lambda a, own: a if own else a[0], solution, batched), batched

    return batchable


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _differentiable(solve: Solver, options: Options, problem: Problem) -> Solution:
    return _batchable(solve, options)(problem)


@partial(_differentiable.defjvp, symbolic_zeros=True)
def _(solve: Solver, options: Options, primals: tuple[Problem], changes: tuple[Problem]) -> Any:
    solution = _differentiable(solve, options._replace(factor=True), *primals)
    change = tree_map(lambda a: None if isinstance(a, SymbolicZero) else a, changes[0])
    with _lenient():
        coef, intercept, factor = tangents(JAX, options, primals[0], solution, change)
    if not options.factor:
        solution = solution._replace(factor=None)
    fixed = tree_map(lambda a: zero_from_primal(a, symbolic_zeros=True), solution)
    return solution, fixed._replace(coef=coef, intercept=intercept, factor=factor)
