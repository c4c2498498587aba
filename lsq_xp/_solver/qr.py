"""The second rung: Householder QR of the design, or of its transpose if it is wide.

It squares nothing, so it also takes magnitudes whose squares are out of range.
"""

from functools import partial

from lsq_xp._problem import Array, Problem, Solution, pairwise, spans
from lsq_xp._solver.arrays import join, nonzero, norm, padded, solve_small
from lsq_xp._solver.cholesky import constrain
from lsq_xp._solver.design import Design
from lsq_xp._solver.householder import long_qr, merge_rows, reduce_rows
from lsq_xp._solver.limits import rank_cutoff
from lsq_xp._solver.outcome import conclude
from lsq_xp._solver.rank import Revealed, reveal
from lsq_xp._status import DOUBTFUL, RANK_DEFICIENT

# A block is this many times as long as it is broad, or more, so that reducing it pays.
ASPECT = 8
# The most columns for which a wide problem can afford an M x M factorisation as its last resort.
WIDEST_AS_TALL = 4096


def _scale(design: Design, columns: Array) -> Array:
    """The norm of each column before centring, as a column. An empty one gets the least of them."""
    xp = design.xp
    scale = norm(design.backend, columns).mT
    if design.shift_norms is not None:
        scale = xp.hypot(scale, design.shift_norms)
    least = xp.min(xp.where(scale > 0, scale, xp.inf), axis=-2, keepdims=True)
    return xp.where(scale == 0, xp.where(xp.isinf(least), 1.0, least), scale)


def _reveal(design: Design, triangle: Array, scale: Array, probe: Array) -> tuple[Revealed, Array]:
    """Invert the scaled triangle, and say which problems were not finite."""
    xp, options = design.xp, design.options
    finite = xp.all(xp.isfinite(triangle) & xp.isfinite(scale), axis=(-2, -1), keepdims=True)
    triangle = xp.where(finite, triangle, design.backend.eye(design.order, design.dtype))
    cutoff = rank_cutoff(options.bits, options.rcond)
    scale = xp.where(finite, scale, 1.0)
    return reveal(design.backend, triangle, scale, probe, cutoff, options.bits), ~finite


def _reduce_block(design: Design, rows: slice) -> tuple[Array, Array]:
    """Reduce some rows of `[roots, A]`. The first column removes what is left of the means."""
    backend, y = design.backend, design.problem.y
    a, roots = design.block(rows), backend.cast(design.roots[..., rows, :], design.dtype)
    if design.options.intercept:
        a = join(backend, [roots, a], -1)
    if y.shape[-1] <= a.shape[-1]:
        return reduce_rows(backend, a, design.present(y[..., rows, :], rows) * roots)
    # Many targets are read once, where they lie and in their own precision.
    q, r = long_qr(backend, a)
    q = backend.cast(q * roots, design.options.dtype)
    pieces = spans(y.shape[-1], max(backend.piece // q.shape[-2], 8 * q.shape[-1]))
    parts = [backend.inner(q, design.present(y[..., rows, s], rows, q.dtype)) for s in pieces]
    return r, backend.cast(join(backend, parts, -1), design.dtype)


def _solve_tall(design: Design) -> Solution:
    backend, xp, first = design.backend, design.xp, int(design.options.intercept)
    order, targets = design.order + first, design.problem.y.shape[-1]
    blocks = map(partial(_reduce_block, design), design.spans(ASPECT * order, targets=False))
    r, right = pairwise(partial(merge_rows, backend), blocks)
    empty = xp.all(r[..., first:] == 0, axis=-2, keepdims=True).mT
    if design.alpha is not None or r.shape[-2] < order:
        # On top, a huge penalty does not swamp the tiny coefficients that it leaves.
        penalty = backend.eye(order, design.dtype) * backend.cast(
            backend.arange(order) >= first, design.dtype
        )
        penalty = penalty[None, None, ...] * (
            0.0 if design.alpha is None else xp.sqrt(design.alpha)
        )
        zeros = backend.full((1, 1, order, targets), 0.0, design.dtype)
        r, right = merge_rows(backend, (penalty, zeros), (r, right))

    scale = _scale(design, r[..., first:])
    triangle = r[..., first:, first:] / scale.mT
    probe = (
        design.means[0].mT * design.weight_root / scale
        if first
        else xp.zeros_like(triangle[..., :1])
    )
    revealed, invalid = _reveal(design, triangle, scale, probe)
    inverse = backend.multiply(revealed.factor, backend.adjoint(revealed.left))
    coef = solve_small(backend, triangle, inverse, right[..., first:, :]) / scale
    # The scale of an empty column is the root of alpha, which may be tiny and magnify rounding.
    coef = xp.where(empty & xp.isfinite(coef), 0.0, coef)

    intercept = None
    if first:
        level = (right[..., :1, :] - backend.matmul(r[..., :1, 1:], coef)) / r[..., :1, :1]
        intercept = level - backend.matmul(design.means[0], coef)
    factor = revealed.factor / scale
    return conclude(
        design, coef, intercept, factor, invalid=invalid, lost=revealed.lost, known=revealed.known
    )


def _solve_wide(design: Design) -> Solution:
    backend, xp, order = design.backend, design.xp, design.order
    blocks = design.spans(ASPECT * order)
    transposed = (backend.adjoint(design.block(span)) for span in blocks)
    # The Q of a long problem is as large as its input, so it is formed again a block at a time.
    parts = (
        list(transposed)
        if len(blocks) == 1
        else [long_qr(backend, a, basis=False)[1] for a in transposed]
    )

    identity = backend.eye(order, design.dtype)[None, None, ...]
    penalty = [] if design.alpha is None else [identity * xp.sqrt(design.alpha)]
    stack = join(backend, penalty + parts, -2)
    scale = _scale(design, stack)
    extra = []
    if design.usable is not None:  # an absent row becomes an unknown of its own
        extra.append(xp.where(design.usable, 0.0, identity))
    if design.options.intercept:  # as in the Gram rung, lift the null vector that centring leaves
        lift = backend.cast(design.roots / scale, design.dtype)
        extra.append((lift / nonzero(backend, norm(backend, lift))).mT)
    q, triangle = long_qr(backend, join(backend, [*extra, stack / scale.mT], -2))
    q = q[..., q.shape[-2] - sum(part.shape[-2] for part in parts) :, :]

    revealed, invalid = _reveal(design, triangle, scale, xp.zeros_like(triangle[..., :1]))
    inverse = backend.multiply(revealed.left, backend.adjoint(revealed.factor))
    solve = partial(solve_small, backend, backend.adjoint(triangle), inverse)
    mixing, factor = solve(design.targets() / scale), revealed.factor / scale
    if design.options.intercept:
        free = solve(extra[-1].mT)
        free = free / nonzero(backend, norm(backend, free))
        mixing = mixing - free * backend.inner(free, mixing)
        factor = constrain(design, factor)
    coef = backend.matmul(q, mixing)
    if len(blocks) > 1:
        bases = (long_qr(backend, backend.adjoint(design.block(span)))[0] for span in blocks)
        pieces = [
            backend.matmul(q, coef[..., i * order : (i + 1) * order, :])
            for i, q in enumerate(bases)
        ]
        coef = join(backend, pieces, -2)

    intercept = design.intercept(coef) if design.options.intercept else None
    return conclude(design, coef, intercept, factor, invalid=invalid, lost=revealed.lost)


def _solve_as_tall(design: Design, inputs: tuple[Array, ...]) -> Solution:
    """Solve penalised wide problems with their columns scaled, by adding absent rows."""
    backend, xp = design.backend, design.xp
    X, y, weights, alpha, factor, known = inputs
    if weights is None:
        weights = backend.full((1, 1, design.rows, 1), 1.0, design.real_dtype)
    X, y, weights = (padded(backend, a, design.columns) for a in (X, y, weights))
    options = design.options._replace(factor=False, stats=False)
    solution = _solve_tall(Design(backend, options, Problem(X, y, weights, alpha), design.bits))
    if factor is not None:  # the wide factor is right only if the rank was truly lost
        factor = xp.where(
            xp.max(solution.rank, axis=-1, keepdims=True) < design.columns, factor, xp.nan
        )
    return solution._replace(factor=factor, known=known)


def solve_qr(design: Design) -> Solution:
    """Solve every problem."""
    if design.tall:
        return _solve_tall(design)
    backend, xp, solution = design.backend, design.xp, _solve_wide(design)
    doubtful = solution.status == DOUBTFUL
    if design.alpha is None or backend.certainly(~doubtful):
        return solution
    # With a penalty the rank is full. Rows can still look dependent when a few columns dwarf the
    # rest, and cutting the rank would then throw the rest away.
    if design.columns > WIDEST_AS_TALL:
        return solution._replace(status=xp.where(doubtful, RANK_DEFICIENT, solution.status))
    inputs = (*design.problem, solution.factor, solution.known)
    size = backend.piece // design.columns**2
    return backend.redo(
        xp.any(doubtful, axis=(-2, -1)), partial(_solve_as_tall, design), inputs, solution, size
    )
