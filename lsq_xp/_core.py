"""From checked arrays of any batch shape to a `LinearFit`. This is the part that JAX compiles."""

from typing import Any

from lsq_xp._backends.base import Backend
from lsq_xp._batch import Batch
from lsq_xp._problem import Array, Options, Solution
from lsq_xp._results import LinearFit
from lsq_xp._solver import ladder


def fit_linear(
    backend: Backend, options: Options, many: bool, split: bool, X: Array, *arrays: Array | None
) -> LinearFit:
    """Solve the problems of `lstsq`. The arguments are those of `Batch.of`."""
    batch = Batch.of(backend, options, many, split, X, *arrays)
    solution = ladder.solve(backend, options, batch.problem)
    return LinearFit(*linear_fields(batch, options, solution, X.shape[-1]))


def linear_fields(
    batch: Batch, options: Options, solution: Solution, columns: int
) -> tuple[Any, ...]:
    """The fields of a `LinearFit` to a design that came with this many columns."""
    intercept, rank, status = map(batch.scalars, solution[1:4])
    return (
        batch.first(solution.coef, columns), intercept, rank if columns else rank * 0, status,
        batch.stats(solution.stats, columns), options.method, batch.many,
    )  # fmt: skip
