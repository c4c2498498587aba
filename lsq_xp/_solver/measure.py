"""The passes over the data that statistics need, given a solution and its factor."""

import operator
from collections.abc import Callable

from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array, Options, Problem, Solution, Sums
from lsq_xp._solver.arrays import join, nonzero, norm, pairwise, real, root, sum_squares
from lsq_xp._solver.derivative import harmless
from lsq_xp._solver.design import Design
from lsq_xp._solver.limits import CONSTANT_MISFIT, epsilon
from lsq_xp._status import INVALID_DATA


def solve_and_measure(
    solve: Callable[[Problem], Solution],
    make_design: Callable[[Problem], Design],
    backend: Backend,
    options: Options,
    problem: Problem,
) -> Solution:
    """Solve, and replace the solution's factor by its `Sums`."""
    xp, targets = backend.xp, problem.y.shape[-1]
    if not options.intercept:
        # R**2 is about the mean when the design can fit a constant. A last target of ones tells.
        ones = backend.full((1, 1, problem.y.shape[-2], 1), 1, problem.y.dtype)
        problem = problem._replace(y=join(backend, [problem.y, ones], -1))
    solution = solve(problem)
    design = make_design(harmless(backend, options, problem) if backend.differentiates(problem) else problem)

    coef = backend.cast(xp.where(solution.status >= INVALID_DATA, 0.0, solution.coef), design.dtype)
    residual = design.residual_norm(coef, centre=options.intercept)
    total = design.residual_norm(None, centre=True)
    if not options.intercept:
        limit = CONSTANT_MISFIT * epsilon(options.bits) * design.weight_root
        total = xp.where(residual[..., -1:] <= limit, total, design.residual_norm(None, centre=False))

    rank = backend.cast(xp.max(solution.rank, axis=-1, keepdims=True), design.real_dtype)
    failed = xp.all(solution.status >= INVALID_DATA, axis=-1, keepdims=True)
    factor = backend.cast(xp.where(failed, 0.0, solution.factor), design.dtype)
    scale, cov, reach, used, known = (_tall if design.tall else _wide)(design, factor, solution.known)
    used = rank if design.alpha is None else xp.where(design.alpha > 0, used, rank)
    intercept_scale = norm(backend, join(backend, [reach, 1 / nonzero(backend, design.weight_root)], -2))
    sums = Sums(
        count=backend.cast(design.count, design.real_dtype),
        used=used + int(options.intercept),
        residual=residual[..., :targets],
        total=total[..., :targets],
        scale=scale,
        cov=cov,
        intercept_scale=intercept_scale,
        known=known,
    )
    own = (part[..., :targets] for part in solution[:4])
    return Solution(*own, sums=Sums(*(backend.expand(part, design.batch) for part in sums)))


def _tall(design: Design, factor: Array, known: Array) -> tuple[Array, ...]:
    """The covariance is `F @ S @ F.mH`, where S is the identity if there is no penalty."""
    backend, xp = design.backend, design.xp
    scale = norm(backend, factor, -1)
    left = right = factor / nonzero(backend, scale)
    reach = pull = xp.zeros_like(factor[..., :1])
    if design.options.intercept:
        reach = pull = backend.adjoint(backend.matmul(design.means[0], factor))
    used = None
    if design.alpha is not None:
        grams = (backend.gram(backend.matmul(design.block(span), factor)) for span in design.spans())
        shrinkage = pairwise(operator.add, grams)
        left, pull = backend.multiply(left, shrinkage), backend.multiply(shrinkage, reach)
        used = real(backend, xp.linalg.trace(shrinkage))[..., None, None]
    reach = root(backend, xp.abs(backend.inner(reach, pull)))
    return scale, backend.multiply(left, backend.adjoint(right)), reach, used, known


def _wide(design: Design, factor: Array, _: None) -> tuple[Array, ...]:
    """The coefficients are `T.mH @ b` for `T = F @ F.mH @ A`, so the covariance is `T.mH @ T`."""
    backend, xp = design.backend, design.xp
    basis = backend.matmul(backend.adjoint(factor), design.block())
    spread = backend.multiply(factor, basis)
    scale = norm(backend, spread)
    mean = design.means[0] if design.options.intercept else xp.zeros_like(basis[..., :1, :])
    reach = norm(backend, backend.multiply(spread, backend.adjoint(mean)))

    # Without a penalty `basis` is orthonormal, and the data determine what lies in its span.
    mean = mean / nonzero(backend, norm(backend, mean, -1))
    outside = sum_squares(backend, mean, -1) - sum_squares(backend, backend.multiply(basis, backend.adjoint(mean)))
    leverage = sum_squares(backend, basis)
    known = join(backend, [1 - leverage, outside], -1).mT < epsilon(design.options.bits) ** 0.5
    if design.alpha is not None:
        known = known | (design.alpha > 0)
    cov = backend.gram(spread / nonzero(backend, scale))
    return scale.mT, cov, reach, xp.sum(leverage, axis=-1, keepdims=True), known
