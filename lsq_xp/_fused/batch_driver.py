"""Running the batch kernel on a `Problem`."""

from collections.abc import Callable

import numpy as np

from lsq_xp import _threads
from lsq_xp._fused.batch import solve_batch
from lsq_xp._fused.lanes import WIDTH
from lsq_xp._fused.memory import Plan, point, readable
from lsq_xp._problem import Options, Problem, Solution, Sums, batch_shape
from lsq_xp._solver.limits import CONSTANT_MISFIT, epsilon, gram_limits, rank_cutoff

# Elements in a task: enough to hide the Python around it, few enough to keep the threads level.
TASK = 2**19
# Scratch memory may always take this much, and beyond it an eighth of the input.
SCRATCH_BYTES = 2**27


def solve(options: Options, problem: Problem, threads: int) -> Solution:
    """The Gram rung on NumPy arrays. A wide factor is not yet constrained by the intercept."""
    rows, columns = problem.X.shape[-2:]
    batch, targets, order = batch_shape(problem), problem.y.shape[-1], min(rows, columns)
    dtype = np.dtype(f"float{options.bits}")

    cutoff = rank_cutoff(options.bits, options.rcond)
    if options.intercept and not problem.tall:
        # The kernel leaves the intercept's constraint to the centring, whose error enters squared.
        cutoff = max(cutoff, epsilon(64) ** 0.5)
    limits = gram_limits(64, options.bits, cutoff, inverse=options.stats)
    flags = {"centre": options.intercept, "omit": options.omit, "with_sums": options.sums}
    plan = Plan(rows, columns, targets, order, **flags, **limits._asdict())

    outputs = {
        "coef": np.empty((*batch, columns, targets), dtype),
        "intercept": np.zeros((*batch, 1, targets), dtype),
        "rank": np.empty((*batch, 1, targets), np.int32),
        "status": np.empty((*batch, 1, targets), np.int32),
    }
    if options.sums:
        # With the batch as the last axis in memory, the arithmetic that follows runs along it.
        for name, shape in ("norms", (3, targets + 1)), ("totals", (3, 1)), ("square", (order, order)):
            outputs[name] = np.zeros((*shape, *batch)).transpose(2, 3, 0, 1)
    elif options.factor:
        outputs["square"] = np.empty((*batch, order, order), dtype)
    inputs = {name: array for name, array in problem._asdict().items() if array is not None}
    if problem.alpha is not None:
        inputs["alpha"] = np.where(problem.alpha < 0, np.nan, problem.alpha.astype(np.float64))

    # The lanes run along the longer batch axis.
    if batch[1] > batch[0]:
        inputs, views = ({k: a.swapaxes(0, 1) for k, a in group.items()} for group in (inputs, outputs))
    else:
        views = outputs
    length, lines = max(batch), min(batch)
    size = -(-TASK // (rows * (columns + targets) * WIDTH)) * WIDTH
    tasks = [(line, start) for line in range(lines) for start in range(0, length, size)]

    def start() -> Callable[[tuple[int, int]], None]:
        job, scratch = plan.start()
        address = scratch.ctypes.data

        def work(task: tuple[int, int], _: np.ndarray = scratch) -> None:
            line, first = task
            held = []
            for name, array in (inputs | views).items():
                part = array[:, line if array.shape[1] > 1 else 0]
                part = part[first : first + size] if len(part) > 1 else part
                held.append(readable(part) if name in inputs else part)
                point(job, name, held[-1])
            solve_batch(job, address, 0, min(size, length - first))

        return work

    room = max(SCRATCH_BYTES, (problem.X.nbytes + problem.y.nbytes) // 8)
    _threads.run(start, tasks, most=min(threads, room // plan.bytes))

    solution = Solution(outputs["coef"], outputs["intercept"], outputs["rank"], outputs["status"])
    known = np.ones((*batch, columns + 1, 1), bool) if options.stats and problem.tall else None
    if options.sums:
        return solution._replace(sums=_sums(options, outputs, known))
    return solution._replace(factor=outputs.get("square"), known=known)


def _sums(options: Options, outputs: dict[str, np.ndarray], known: np.ndarray | None) -> Sums:
    norms, totals, cov = np.sqrt(outputs["norms"]), outputs["totals"], outputs["square"]
    residual, centred, whole = (norms[..., row : row + 1, :] for row in range(3))
    total = centred[..., :-1]
    if not options.intercept:  # the last target is the constant
        constant = residual[..., -1:] <= CONSTANT_MISFIT * epsilon(options.bits) * whole[..., -1:]
        total = np.where(constant, total, whole[..., :-1])
    count, used, variance = (totals[..., row : row + 1, :] for row in range(3))
    return Sums(count, used, residual[..., :-1], total, np.ones_like(cov[..., :1]), cov, np.sqrt(variance), known)
