"""The ladder: each problem of a batch climbs only as far as it must.

The first rung runs on the whole batch. Each later one gathers the problems still in doubt, so its
cost follows their number. Shapes never depend on values, so the same code runs under tracing.
"""

from collections.abc import Callable
from functools import partial

from lsq_xp import _plan
from lsq_xp._backends.base import Backend
from lsq_xp._problem import Options, Problem, Solution, batch_shape
from lsq_xp._solver.derivative import harmless
from lsq_xp._solver.design import Design
from lsq_xp._solver.gram import solve_gram
from lsq_xp._solver.measure import measure, with_constant_target
from lsq_xp._solver.qr import solve_qr
from lsq_xp._status import DOUBTFUL

Rung = Callable[[Design], Solution]


def solve(backend: Backend, options: Options, problem: Problem) -> Solution:
    """Solve a batch to the contract, with its statistics if `options.stats` asks for them."""
    if not backend.differentiates(problem):
        return climb(
            backend, options._replace(factor=options.stats, measure=options.stats), problem
        )
    if not options.stats:
        return backend.differentiable(climb, options, problem)
    # Measured after the ladder, statistics are differentiated like any other array code.
    problem = with_constant_target(backend, options, problem)
    solution = backend.differentiable(climb, options._replace(factor=True), problem)
    return measure(
        Design(backend, options, harmless(backend, options, problem), options.bits), solution
    )


def climb(backend: Backend, options: Options, problem: Problem) -> Solution:
    natural = options._replace(method=_plan.natural_method(*problem.X.shape[-2:]))
    if options.factor:  # the larger Gram matrix yields no factor of the smaller
        options = natural
    careful = backend.careful_bits(options.bits)
    rungs: list[tuple[Options, Rung, int]] = [(natural, solve_qr, careful)]
    solution = backend.fused(options, problem)
    if solution is None:
        if not (options.orthogonal or (backend.starts_orthogonal and _plan.many_targets(problem))):
            first = careful if _plan.is_small(problem) else options.bits
            rungs[:0] = [(options, solve_gram, bits) for bits in sorted({first, careful})]
        step = partial(_step, backend, *rungs.pop(0))
        solution = backend.in_pieces(step, problem, _first_piece(backend, options, problem))

    for rung in rungs:
        if not backend.in_doubt(solution.status):
            break
        mask = backend.xp.any(solution.status == DOUBTFUL, axis=(-2, -1))
        size = backend.piece // _elements(options, problem)
        solution = backend.redo(
            mask, partial(_step, backend.for_rare_work(), *rung), problem, solution, size
        )
    return solution


def _step(backend: Backend, options: Options, rung: Rung, bits: int, problem: Problem) -> Solution:
    if options.measure:
        problem = with_constant_target(backend, options, problem)
    swept = backend.swept(options, problem) if rung is solve_gram else None
    design = swept or Design(backend, options, problem, bits)
    return measure(design, rung(design)) if options.measure else rung(design)


def _elements(options: Options, problem: Problem) -> int:
    (rows, columns), targets = problem.X.shape[-2:], problem.y.shape[-1]
    return int(rows * (columns + targets) + options.measure * columns**2 * targets)


def _first_piece(backend: Backend, options: Options, problem: Problem) -> int:
    """How many problems the first rung works on at once."""
    rows, columns = problem.X.shape[-2:]
    order, length = sorted((rows, columns))
    if options.method != _plan.natural_method(rows, columns):
        return int(backend.piece // length**2)
    if (
        _plan.is_ridge_path(options, problem)
        and batch_shape(problem)[0] == 1
        and not options.measure
    ):
        # The Gram matrix is formed once a piece, and the design is not copied.
        each = 4 * order**2 + (columns + order) * problem.y.shape[-1]
        return int(max(backend.piece, rows * columns // 4) // each)
    return backend.batch_piece(problem, options) // _elements(options, problem)
