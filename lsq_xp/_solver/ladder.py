"""The ladder: each problem of a batch climbs only as far as it must.

The first rung runs on the whole batch. Each later one gathers the problems still in doubt, so its
cost follows their number. Shapes never depend on values, so the same code runs under tracing.
"""

from collections.abc import Callable
from functools import partial

from lsq_xp import _plan
from lsq_xp._backends.base import Backend
from lsq_xp._problem import Options, Problem, Solution, batch_shape
from lsq_xp._solver.design import Design
from lsq_xp._solver.gram import solve_gram
from lsq_xp._solver.measure import solve_and_measure
from lsq_xp._solver.qr import solve_qr
from lsq_xp._status import DOUBTFUL

Rung = Callable[[Design], Solution]


def solve(backend: Backend, options: Options, problem: Problem) -> Solution:
    """Solve a batch to the contract, with `sums` if `options.stats` asks for them."""
    differentiated = backend.differentiates(problem)
    # Measuring piece by piece bounds the memory, but derivatives must see it done.
    options = options._replace(factor=options.stats, sums=options.stats and problem.tall and not differentiated)
    run = partial(backend.differentiable, climb, options) if differentiated else partial(climb, backend, options)
    if options.stats and not options.sums:
        make_design = partial(Design, backend, options, bits=options.bits)
        return solve_and_measure(run, make_design, backend, options, problem)
    return run(problem)


def climb(backend: Backend, options: Options, problem: Problem) -> Solution:
    natural = options._replace(method=_plan.natural_method(*problem.X.shape[-2:]))
    if options.factor:  # the larger Gram matrix yields no factor of the smaller
        options = natural
    careful = backend.careful_bits(options.bits)
    rungs: list[tuple[Options, Rung, int]] = [(natural, solve_qr, careful)]
    solution = backend.fused(options, problem)
    if solution is None:
        if not (options.orthogonal or _plan.many_targets(problem)):
            first = careful if _plan.is_small(problem) else options.bits
            rungs[:0] = [(options, solve_gram, bits) for bits in sorted({first, careful})]
        step = partial(_step, backend, *rungs.pop(0))
        solution = backend.in_pieces(step, problem, _piece_size(backend, options, problem))

    size = backend.piece // _elements(problem)
    for rung in rungs:
        doubtful = solution.status == DOUBTFUL
        if backend.certainly(~doubtful):
            break
        mask = backend.xp.any(doubtful, axis=(-2, -1))
        solution = backend.redo(mask, partial(_step, backend, *rung), problem, solution, size)
    return solution


def _step(backend: Backend, options: Options, rung: Rung, bits: int, problem: Problem) -> Solution:
    def make_design(problem: Problem) -> Design:
        swept = backend.swept(options, problem) if rung is solve_gram else None
        return swept or Design(backend, options, problem, bits)

    if not options.sums:
        return rung(make_design(problem))
    return solve_and_measure(lambda p: rung(make_design(p)), make_design, backend, options, problem)


def _elements(problem: Problem) -> int:
    rows, columns = problem.X.shape[-2:]
    return int(rows * (columns + problem.y.shape[-1]))


def _piece_size(backend: Backend, options: Options, problem: Problem) -> int:
    """How many problems to work on at once."""
    rows, columns = problem.X.shape[-2:]
    order, length = sorted((rows, columns))
    if options.method != _plan.natural_method(rows, columns):
        return int(backend.piece // length**2)
    if _plan.is_ridge_path(options, problem) and batch_shape(problem)[0] == 1:
        # The Gram matrix is formed once a piece, and the design is not copied.
        each = 4 * order**2 + (columns + order) * problem.y.shape[-1]
        return int(max(backend.piece, rows * columns // 4) // each)
    return backend.batch_piece(problem, options) // _elements(problem)
