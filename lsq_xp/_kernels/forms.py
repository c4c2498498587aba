"""The three ways to solve a kernel ridge problem. Each gives a `Solved`."""

from functools import partial
from typing import NamedTuple

from lsq_xp._backends.base import Backend
from lsq_xp._batch import one_by_one
from lsq_xp._kernels.functions import Kernel
from lsq_xp._problem import Array, Options, Problem, tree_map
from lsq_xp._solver import ladder, reduction
from lsq_xp._solver.arrays import join, nonzero
from lsq_xp._solver.definite import checked_factor, solve_definite
from lsq_xp._solver.derivative import harmless
from lsq_xp._solver.design import Design
from lsq_xp._solver.householder import ASPECT
from lsq_xp._solver.limits import epsilon
from lsq_xp._status import DOUBTFUL, INVALID_DATA, NO_DATA, OK

# The ladder holds up to this many matrices of a system's size, when Cholesky has failed on it.
LADDER_COPIES = 24
# The centres' kernel matrix is singular to rounding, so its diagonal grows by this many eps a row.
JITTER = 4


class Solved(NamedTuple):
    dual: Array  # (P, Q, N, K), or a row for each centre
    intercept: Array
    status: Array
    # For predictions: the coefficients of the embedding or else the dual ones, then the intercept.
    # They can be huge and cancel, so they keep the precision that they were solved in.
    coef: Array | None = None


def embedded(backend: Backend, options: Options, problem: Problem) -> Solved:
    """Ridge regression on the features in `problem.X`."""
    xp = backend.xp
    solution = ladder.unmeasured(backend, options._replace(factor=True), problem)
    design = Design(backend, options, harmless(backend, options, problem), options.bits)
    failed, alpha = solution.status >= INVALID_DATA, design.alpha
    coef = xp.where(failed, 0.0, solution.coef)
    factor = xp.where(xp.all(failed, axis=-1, keepdims=True), 0.0, solution.factor)

    def inverse(vectors: Array) -> Array:
        return backend.matmul(factor, backend.inner(factor, vectors))

    def least_norm() -> Array:
        return design.fitted(inverse(coef))

    if not design.tall:
        dual = inverse(design.targets())
    elif alpha is None:
        dual = least_norm()
    else:
        dual = (design.targets() - design.fitted(coef)) / nonzero(backend, alpha)
        dual = backend.when(alpha == 0, least_norm, dual)
    dual = xp.where(failed, xp.nan, dual * design.roots)
    both = xp.concat([solution.coef, solution.intercept], axis=-2)
    return Solved(dual, solution.intercept, solution.status, xp.where(failed, xp.nan, both))


def _screened(design: Design) -> tuple[Array, Array]:
    """The status that the data alone decide, and the weights with zeros in bad problems."""
    backend, xp = design.backend, design.xp

    def bad(array: Array) -> Array:
        return ~xp.all(xp.isfinite(array), axis=-2, keepdims=True)

    def bad_rows(X: Array, roots: Array) -> Array:
        return ~xp.all(xp.isfinite(X), axis=-1, keepdims=True) & (roots != 0)

    size = backend.block() // (design.batch[0] * design.columns)
    rows = backend.in_blocks(bad_rows, (design.problem.X, design.roots), -2, size)
    spoilt = xp.any(rows, axis=-2, keepdims=True) | bad(design.roots)
    spoilt = spoilt if design.alpha is None else spoilt | bad(design.alpha)
    invalid = spoilt | bad(design.present(design.problem.y))
    status = backend.full((*design.batch, 1, invalid.shape[-1]), OK, xp.int32)
    status = xp.where(design.count == 0, NO_DATA, xp.where(invalid, INVALID_DATA, status))
    weights = xp.ones_like(design.roots) if design.weights is None else design.weights
    return status, xp.where(spoilt, 0.0, weights)


def _cleaned(backend: Backend, options: Options, problem: Problem) -> tuple[Array, Problem]:
    xp = backend.xp
    status, weights = _screened(Design(backend, options, problem, options.bits))
    y = xp.where(xp.isfinite(problem.y) & (weights != 0), problem.y, 0.0)
    alpha = xp.zeros_like(weights[..., :1, :])
    if problem.alpha is not None:
        alpha = xp.where(problem.alpha > 0, backend.cast(problem.alpha, alpha.dtype), alpha)
    return status, Problem(problem.X, y, weights, alpha)


def _concluded(backend: Backend, options: Options, status: Array, found: Solved) -> Solved:
    xp = backend.xp
    level = found.intercept if options.intercept else xp.zeros_like(found.intercept)
    both = xp.concat([found.dual, level], axis=-2)
    rounded = backend.cast(both, options.dtype)
    finite = xp.all(xp.isfinite(rounded), axis=-2, keepdims=True)
    own = xp.where(finite & (found.status != DOUBTFUL), found.status, INVALID_DATA)
    status = xp.where(status == OK, own, status)
    both, rounded = (xp.where(status >= INVALID_DATA, xp.nan, a) for a in (both, rounded))
    level = rounded[..., -1:, :] if options.intercept else backend.cast(level, options.dtype)
    return Solved(rounded[..., :-1, :], level, status, both)


def exact(
    backend: Backend, options: Options, kernel: Kernel, problem: Problem, support: Array
) -> Solved:
    """Solve the N x N system. `support` is X made finite, or else the precomputed kernel."""
    xp, rows = backend.xp, problem.X.shape[-2]
    status, problem = _cleaned(backend, options, problem)
    inputs = support, *problem[1:], kernel.gamma, kernel.coef0
    step = partial(_system, backend, options._replace(omit=False), kernel)
    size = backend.block() // rows**2
    first = partial(one_by_one, backend, partial(step, options.bits, False))
    found = backend.in_pieces(first, inputs, size)

    careful = backend.careful_bits(options.bits)
    found = Solved(*(backend.cast(a, backend.floating(careful)) for a in found[:2]), found.status)  # type: ignore[call-arg]
    later = [partial(step, careful, False)] * (careful > options.bits)
    if LADDER_COPIES * rows**2 * careful // 8 <= backend.memory():
        later.append(partial(step, careful, True))
    for again in later:
        doubtful = xp.any((found.status == DOUBTFUL) & (status == OK), axis=(-2, -1))
        found = backend.mend(doubtful, partial(one_by_one, backend, again), inputs, found, size)
    return _concluded(backend, options, status, found)


def _system(
    backend: Backend, options: Options, kernel: Kernel, bits: int, by_ladder: bool,
    inputs: tuple[Array, ...],
) -> Solved:  # fmt: skip
    """With R the roots of the weights, solve `(R K R + alpha) u + R 1 intercept = R y`."""
    xp = backend.xp
    X, y, weights, alpha, gamma, coef0 = (backend.cast(a, backend.floating(bits)) for a in inputs)
    design = Design(backend, options, Problem(X[..., :1], y, weights), bits)
    kernel, roots, b = kernel._replace(gamma=gamma, coef0=coef0), design.roots, design.targets()
    plain, extra = backend.certainly(roots == 1), xp.where(roots == 0, 1.0, alpha)

    def panel(rows: slice) -> Array:
        later = slice(rows.start, None)
        if kernel.kind == "precomputed":
            values = X[..., rows, later]
        else:
            values = kernel.between(backend, X[..., rows, :], X[..., later, :])
        if plain:
            return values
        both = roots[..., rows, :] * roots[..., later, :].mT
        return xp.where(both == 0, 0.0, values) * both

    if by_ladder:  # which takes a singular or indefinite kernel
        matrix = panel(slice(0, design.rows)) + backend.eye(design.rows, X.dtype) * extra
        if options.intercept:
            peak = backend.constant(
                nonzero(backend, xp.max(xp.abs(matrix), axis=(-2, -1), keepdims=True))
            )
            border = peak / nonzero(backend, design.weight_root)
            last = join(backend, [(border * roots).mT, xp.zeros_like(peak)], -1)
            matrix = join(backend, [join(backend, [matrix, border * roots], -1), last], -2)
            b = join(backend, [b, xp.zeros_like(b[..., :1, :])], -2)
        plain_fit = options._replace(dtype=X.dtype, bits=bits, intercept=False)
        solution = ladder.solve(backend, plain_fit, Problem(matrix, b))
        dual, status = solution.coef[..., : design.rows, :], solution.status
        level = solution.coef[..., -1:, :] * (border if options.intercept else 0.0)
    else:
        solved, trusted = solve_definite(backend, panel, extra, join(backend, [b, roots], -1))
        dual, free = solved[..., :-1], solved[..., -1:]
        level = backend.inner(roots, dual) / nonzero(backend, backend.inner(roots, free))
        dual = dual - free * level if options.intercept else dual
        status = xp.where(trusted, backend.full(level.shape, OK, xp.int32), DOUBTFUL)
    return Solved(dual * roots, level + design.means[1] if options.intercept else 0 * level, status)


def on_centres(
    backend: Backend, options: Options, kernel: Kernel, problem: Problem, centres: Array
) -> Solved:
    """Nystroem's approximation: the best function in the span of the kernel at the centres."""
    xp, (rows, count) = backend.xp, (problem.X.shape[-2], centres.shape[-2])
    clean, bits = partial(_cleaned, backend, options), backend.careful_bits(options.bits)
    options = options._replace(omit=False)
    dtype = backend.floating(bits)
    size = max(backend.block() // count, 4 * ASPECT * count)

    def worse(a: Array, b: Array) -> Array:
        return xp.where((a == NO_DATA) | (b == INVALID_DATA), b, a)

    def screened(*block: Array) -> Array:
        return clean(Problem(*block, problem.alpha))[0]  # type: ignore[call-arg]

    status = backend.reduce_blocks(screened, worse, problem[:3], size)

    def columns(own: Kernel, centres: Array, *block: Array) -> Problem:
        X, y, weights, _ = clean(Problem(*block))[1]
        X = backend.cast(X, dtype)
        return Problem(own.between(backend, xp.where(xp.isfinite(X), X, 0.0), centres), y, weights)

    def solve(smooth: bool, *inputs: Array) -> Solved:
        X, y, weights, alpha, centres, *settings = inputs
        centres, gamma, coef0 = (backend.cast(array, dtype) for array in (centres, *settings))
        own = kernel._replace(gamma=gamma, coef0=coef0)
        inner = own.between(backend, centres, centres)
        jitter = JITTER * count * epsilon(bits) * nonzero(backend, backend.diagonal(inner))
        factor, fine = checked_factor(
            backend, inner + backend.eye(count, dtype) * jitter, smooth=smooth
        )

        centres = backend.after(factor, centres)

        def reduced(*block: Array) -> reduction.Reduced:
            return reduction.reduce_block(backend, options, columns(own, centres, *block), bits)[0]

        if smooth or rows <= size:
            posed, x_shift, y_shift = columns(own, centres, X, y, weights), 0.0, 0.0
        else:
            add = partial(reduction.combine, backend)
            total = backend.reduce_blocks(reduced, add, (X, y, weights), size)
            posed, (x_shift, y_shift) = reduction.as_problem(backend, total), total[2:]
        posed = Problem(
            backend.multiply(posed.X + x_shift, factor), posed.y + y_shift, posed.weights, alpha
        )
        wide = options._replace(dtype=dtype, bits=bits)
        solution = ladder.solve(backend, wide, tree_map(partial(backend.cast, dtype=dtype), posed))
        failed = (solution.status >= INVALID_DATA) | ~fine
        dual = backend.multiply(factor, xp.where(failed, 0.0, solution.coef))
        return Solved(dual, solution.intercept, xp.where(failed, INVALID_DATA, solution.status))

    def piece(inputs: tuple[Array, ...]) -> Solved:
        if getattr(kernel.kind, "traced", False):
            return solve(True, *inputs)
        found = solve(False, *tree_map(backend.constant, inputs))
        smooth = backend.with_derivative(found[:2], lambda *own: solve(True, *own)[:2], *inputs)
        return Solved(*smooth, found.status)

    inputs = *problem, centres, kernel.gamma, kernel.coef0
    each = min(rows, size) * count
    found = backend.in_pieces(partial(one_by_one, backend, piece), inputs, backend.block() // each)
    return _concluded(backend, options, status, found)
