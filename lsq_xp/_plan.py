"""Choosing how to solve, from shapes alone."""

import math

from lsq_xp._problem import Method, Options, Problem, batch_shape

# Refinement makes three products with every target, and an explicit Q makes one. Forming Q costs
# about as much as those two products do for this many targets a column.
TARGETS_PER_COLUMN = 4
# Below this many elements a call is all overhead, and double precision is free.
SMALL = 2**14
# Gram-sized arrays that are alive at once: the matrix, its factor and the inverse of that.
GRAM_COPIES = 3


def operations(method: Method, rows: int, columns: int, targets: int) -> float:
    """Multiply-adds to form, factor and invert a Gram matrix, then solve and refine once."""
    order, length = (columns, rows) if method == "primal" else (rows, columns)
    return order**2 * length / 2 + order**3 / 3 + targets * (3 * order * length + 2 * order**2)


def natural_method(rows: int, columns: int) -> Method:
    """The form with the smaller Gram matrix."""
    return "primal" if rows >= columns else "dual"


def choose_method(rows: int, columns: int, targets: int) -> Method:
    """The form with the fewer operations."""
    primal, dual = (operations(method, rows, columns, targets) for method in ("primal", "dual"))
    return "primal" if primal <= dual else "dual"


def refuse_oversized(method: Method, rows: int, columns: int, item_bytes: int, memory: int) -> None:
    """Raise if the forced form's Gram matrix cannot be worked on in `memory` bytes."""
    order = columns if method == "primal" else rows
    if GRAM_COPIES * order**2 * item_bytes > memory:
        raise ValueError(
            f"method={method!r} needs a {order:,} x {order:,} Gram matrix of "
            f"{gigabytes(order**2 * item_bytes)}, {GRAM_COPIES} times over, and the device has "
            f"{gigabytes(memory)}. Use method='auto', which gives the same answer through a "
            f"{min(rows, columns):,} x {min(rows, columns):,} one."
        )


def gigabytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB"


def many_targets(problem: Problem) -> bool:
    """Whether starting at the QR rung is cheaper than refining every target."""
    return problem.tall and problem.y.shape[-1] >= TARGETS_PER_COLUMN * (problem.X.shape[-1] + 1)


def is_small(problem: Problem) -> bool:
    return math.prod(batch_shape(problem)) * math.prod(problem.X.shape[-2:]) < SMALL


def is_ridge_path(options: Options, problem: Problem) -> bool:
    """Whether several problems have the same Gram matrix, and differ in their penalty."""
    shared = problem.weights is None or problem.weights.shape[1] == 1
    return batch_shape(problem)[1] > 1 and shared and not options.omit
