"""Running the batch kernel on a `Problem`."""

from collections.abc import Callable
from functools import partial

import numpy as np

from lsq_xp import _threads
from lsq_xp._backends.numpy_ import NUMPY
from lsq_xp._fused.batch import solve_batch
from lsq_xp._fused.lanes import WIDTH
from lsq_xp._fused.memory import Plan, point, readable
from lsq_xp._problem import Options, Problem, Solution, Statistics, batch_shape, tree_map
from lsq_xp._solver.limits import epsilon, gram_cutoff, gram_limits
from lsq_xp._solver.statistics import Sums, statistics

# Elements in a task: enough to hide the Python around it, few enough to keep the threads level.
SMALLEST_TASK, LARGEST_TASK, TASKS_A_THREAD = 2**17, 2**20, 4
# Scratch memory may always take this much, and beyond it an eighth of the input.
SCRATCH_BYTES = 2**26


def solve(options: Options, problem: Problem, threads: int) -> Solution:
    """The Gram rung on NumPy arrays. A wide factor is not yet constrained by the intercept."""
    (rows, columns), primal = problem.X.shape[-2:], options.method == "primal"
    batch, targets, order = batch_shape(problem), problem.y.shape[-1], columns if primal else rows
    dtype = np.dtype(f"float{options.bits}")

    cutoff = gram_cutoff(options)
    if options.intercept and not primal:
        # The kernel leaves the intercept's constraint to the centring, whose error enters squared.
        cutoff = max(cutoff, epsilon(64) ** 0.5)
    limits = gram_limits(64, options.bits, cutoff, inverse=options.stats)
    flags = {"centre": options.intercept, "omit": options.omit, "with_sums": options.measure}
    flags["primal"] = primal
    flags["shared"] = not primal and len(problem.X) == 1 and _squares_are_finite(problem.X)
    plan = Plan(rows, columns, targets, order, **flags, **limits._asdict())

    outputs = {
        "coef": np.empty((*batch, columns, targets), dtype),
        "intercept": np.zeros((*batch, 1, targets), dtype),
        "rank": np.empty((*batch, 1, targets), np.int32),
        "status": np.empty((*batch, 1, targets), np.int32),
    }
    if options.factor and not options.measure:
        outputs["square"] = np.empty((*batch, order, order), dtype)
    stats = None
    if options.measure:
        heights = 1, 1, 1, 1, columns**2, columns, 1 if options.intercept else None
        stats = Statistics(*(n and np.empty((*batch, n, targets), dtype) for n in heights))
    inputs = {name: array for name, array in problem._asdict().items() if array is not None}
    if problem.alpha is not None:
        inputs["alpha"] = np.where(problem.alpha < 0, np.nan, problem.alpha.astype(np.float64))

    # The lanes run along the longer batch axis.
    axes = (0, 1, 2, 3) if batch[0] > batch[1] else (1, 0, 2, 3)

    def part(line: int, span: slice, array: np.ndarray) -> np.ndarray:
        array = array.transpose(axes)
        return array[span if len(array) > 1 else slice(None), line % array.shape[1]]

    length, lines = max(batch), min(batch)
    elements, threads = rows * (columns + targets), min(threads, _threads.allowed())
    task = min(
        max(length * lines * elements // (TASKS_A_THREAD * threads), SMALLEST_TASK), LARGEST_TASK
    )
    size = -(-(SMALLEST_TASK * 2 if options.measure else task) // (elements * WIDTH)) * WIDTH
    tasks = [(line, start) for line in range(lines) for start in range(0, length, size)]

    def start() -> Callable[[tuple[int, int]], None]:
        job, scratch = plan.start()
        address = scratch.ctypes.data

        def work(task: tuple[int, int], _: np.ndarray = scratch) -> None:
            line, first = task
            count, cut = min(size, length - first), partial(part, line, slice(first, first + size))
            arrays = {name: readable(cut(array)) for name, array in inputs.items()}
            arrays |= {name: cut(array) for name, array in outputs.items()}
            if stats is not None:
                # With the batch last in memory, the arithmetic that follows runs along it.
                shapes = {"norms": (3, targets + 1), "totals": (3, 1), "square": (order, order)}
                arrays |= {k: np.zeros((*s, count)).transpose(2, 0, 1) for k, s in shapes.items()}
            for name, array in arrays.items():
                point(job, name, array)
            solve_batch(job, address, 0, count)
            if stats is not None:
                found = statistics(NUMPY, options, _sums(options, arrays), arrays["status"][None])
                tree_map(lambda whole, own: np.copyto(cut(whole), own[0]), stats, found)

        return work

    room = max(SCRATCH_BYTES, (problem.X.nbytes + problem.y.nbytes) // 8)
    _threads.run(start, tasks, most=min(threads, room // plan.bytes))

    solution = Solution(outputs["coef"], outputs["intercept"], outputs["rank"], outputs["status"])
    if options.measure:
        return solution._replace(stats=stats)
    known = np.ones((*batch, columns + 1, 1), bool) if options.stats and problem.tall else None
    return solution._replace(factor=outputs.get("square"), known=known)


def _squares_are_finite(X: np.ndarray) -> bool:
    """Otherwise a row that is absent from some problem would spoil the product that all share."""
    return bool(np.isfinite(4 * np.square(X, dtype=np.float64).sum()))


def _sums(options: Options, arrays: dict[str, np.ndarray]) -> Sums:
    norms, cov = (
        np.sqrt(arrays["norms"][..., :-1] if options.intercept else arrays["norms"]),
        arrays["square"][None],
    )
    count, used, variance = (arrays["totals"][None, :, row : row + 1] for row in range(3))
    residual, centred, whole = (norms[None, :, row : row + 1] for row in range(3))
    scale = np.ones_like(cov[..., :1])
    known = np.ones((1, 1, cov.shape[-1] + 1, 1), bool)
    return Sums(count, used, residual, centred, whole, scale, cov, np.sqrt(variance), known)
