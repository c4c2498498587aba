"""How the solver meets `jit`, `vmap`, differentiation and explicit sharding."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from lsq_xp._backends.jax_.control import Control
from lsq_xp._backends.jax_.sharding import Core, automatic
from lsq_xp._backends.jax_.unrolled import Unrolled
from lsq_xp._layout import solve_mapped
from lsq_xp._problem import Options, Problem, Solution, tree_map
from lsq_xp._solver.derivative import tangents

T = TypeVar("T")
Solver = Callable[..., Solution]

# On a CPU each program holds some 600 memory maps, and XLA aborts at Linux's limit of 65,530.
MOST_PROGRAMS = 32


class JaxBackend(Control):
    def run(
        self, function: Callable[..., T], static: tuple[Any, ...], core: Core, *arrays: Any
    ) -> T:
        types = tuple(None if a is None else (a.shape, a.dtype) for a in arrays)
        return _compiled(function, static, core, types)(*arrays)

    def for_first_rung(self) -> Control:
        return _Forward(jnp, None)

    def differentiates(self, problem: Problem) -> bool:
        return True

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
        # The solver broadcasts and mixes types freely, whatever its caller allows itself.
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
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
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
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
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        coef, intercept, factor = tangents(JAX, options, primals[0], solution, change)
    if not options.factor:
        solution = solution._replace(factor=None)
    fixed = tree_map(lambda a: zero_from_primal(a, symbolic_zeros=True), solution)
    return solution, fixed._replace(coef=coef, intercept=intercept, factor=factor)
