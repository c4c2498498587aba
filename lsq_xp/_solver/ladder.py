"""The ladder: each problem of a batch climbs only as far as it must.

The first rung runs on the whole batch, by the route that the cost model picks. Each later one
gathers the problems still in doubt, so its cost follows their number. Shapes never depend on
values, so the same code runs under tracing.
"""

from collections.abc import Callable
from functools import partial

from lsq_xp._backends.base import Backend
from lsq_xp._cost.choice import estimate
from lsq_xp._cost.sizes import Sizes
from lsq_xp._cost.work import takes
from lsq_xp._problem import Array, Options, Problem, Solution
from lsq_xp._solver.derivative import harmless
from lsq_xp._solver.design import Design
from lsq_xp._solver.gram import solve_gram
from lsq_xp._solver.measure import measure, with_constant_target
from lsq_xp._solver.qr import solve_qr
from lsq_xp._solver.shared import SharedDesign, common
from lsq_xp._status import DOUBTFUL

# Below this many elements a call is all overhead, and double precision is free.
SMALL = 2**14
# The sweep kernel copies nothing, and needs this many pieces' worth to keep its threads busy.
SWEPT_PIECES = 256


def solve(
    backend: Backend, options: Options, problem: Problem, residual: Array | None = None
) -> Solution:
    """Solve a batch to the contract, with its statistics if `options.stats` asks for them.

    With the norm of a `residual`, they are those of a curve that has this design as its Jacobian.
    """
    if not options.stats:
        return unmeasured(backend, options, problem)
    if residual is None and not backend.differentiates(problem):
        return climb(backend, options._replace(factor=True, measure=True), problem)
    # Measured after the ladder, statistics are differentiated like any other array code.
    problem = with_constant_target(backend, options, problem)
    solution = unmeasured(backend, options._replace(factor=True), problem)
    design = Design(backend, options, harmless(backend, options, problem), options.bits)
    return measure(design, solution, residual)


def unmeasured(backend: Backend, options: Options, problem: Problem) -> Solution:
    """The solution alone. `options.stats` only asks that the factor be good enough to report."""
    if backend.differentiates(problem):
        return backend.differentiable(climb, options, problem)
    return climb(backend, options, problem)


def climb(backend: Backend, options: Options, problem: Problem) -> Solution:
    if (solution := backend.delegate(climb, options, problem)) is not None:
        return solution
    free = options.method == "primal" and not (options.route or options.factor or options.stats)
    if free and (solution := backend.shortcut(options, problem, rough=False)) is not None:
        return solution
    sizes = Sizes.of(options, problem, backend.is_complex(options.dtype))
    natural = options._replace(method=sizes.natural, route=None)
    # The larger Gram matrix is singular without a penalty, and yields no factor of the smaller.
    if options.factor or problem.alpha is None:
        options = options._replace(method=sizes.natural)
    route = options.route or estimate(sizes, options.method, *backend.costs()).route
    solution = first_rung(backend, options._replace(route=route), problem, sizes)

    rare, careful = backend.for_rare_work(), backend.careful_bits(options.bits)
    rungs: list[Callable[[Problem], Solution]] = []
    if backend.retries and options.method != sizes.natural:
        rungs.append(partial(climb, rare, natural))
    elif route != "qr":
        narrow = route == "blocks" and _first_bits(backend, sizes) < careful
        large = sizes.rows * sizes.columns > backend.piece
        if narrow and large and "sweep" in backend.routes and takes("sweep", sizes, sizes.natural):
            rungs.append(_rung(rare, natural, solve_gram, backend.swept))
        elif narrow or (route == "shared" and backend.retries):
            rungs.append(_rung(rare, natural, solve_gram, Design, bits=careful))
        rungs.append(_rung(rare, natural, solve_qr, Design, bits=careful))
    for rung in rungs:
        if not backend.in_doubt(solution.status):
            break
        mask = backend.xp.any(solution.status == DOUBTFUL, axis=(-2, -1))
        size = backend.piece // sizes.held("qr", sizes.natural)
        solution = backend.redo(mask, rung, problem, solution, size)
    return solution


def _first_bits(backend: Backend, sizes: Sizes) -> int:
    small = sizes.count * sizes.rows * sizes.columns < SMALL
    return backend.careful_bits(sizes.bits) if small else sizes.bits


def first_rung(backend: Backend, options: Options, problem: Problem, sizes: Sizes) -> Solution:
    """Take the route and the form that the options name."""
    rung, larger = partial(_rung, backend, options), options.method != sizes.natural
    piece = backend.batch_piece(sizes.reweighted)
    match route := options.route:
        case "blocks":
            step = rung(solve_gram, Design, bits=_first_bits(backend, sizes), larger=larger)
            if not sizes.reweighted and sizes.designs == 1:  # each piece forms the Gram matrix anew
                piece = max(piece, sizes.rows * sizes.columns // 4)
        case "shared":
            once = common(backend, options, problem.X)
            step = rung(solve_gram, SharedDesign, common=once, larger=larger)
        case "qr":
            step = rung(solve_qr, Design, bits=backend.careful_bits(options.bits))
        case "sweep":
            step, piece = rung(solve_gram, backend.swept), piece * SWEPT_PIECES
        case _:
            return backend.fused(options, problem)
    return backend.in_pieces(step, problem, piece // sizes.held(route, options.method))


def _rung(
    backend: Backend, options: Options, solver: Callable[[Design], Solution],
    kind: Callable[..., Design], **details: object,
) -> Callable[[Problem], Solution]:  # fmt: skip
    """A solver on one kind of design, followed by the statistics if they are wanted."""

    def step(problem: Problem) -> Solution:
        if options.measure:
            problem = with_constant_target(backend, options, problem)
        design = kind(backend, options, problem, **details)
        return measure(design, solver(design)) if options.measure else solver(design)

    return step
