"""The passes over the data that statistics need, given a solution and its factor."""

from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array, Options, Problem, Solution
from lsq_xp._solver.arrays import join, nonzero, norm, root
from lsq_xp._solver.design import Design
from lsq_xp._solver.limits import epsilon
from lsq_xp._solver.statistics import Sums, statistics
from lsq_xp._status import INVALID_DATA


def with_constant_target(backend: Backend, options: Options, problem: Problem) -> Problem:
    """R**2 is about the mean if the model can fit a constant, which a last target of ones tells."""
    if options.intercept:
        return problem
    ones = backend.full((1, 1, problem.y.shape[-2], 1), 1, problem.y.dtype)
    if problem.y.shape[-1] == 1:  # so that each stays contiguous
        return problem._replace(y=join(backend, [problem.y.mT, ones.mT], -2).mT)
    return problem._replace(y=join(backend, [problem.y, ones], -1))


def measure(design: Design, solution: Solution, residual: Array | None = None) -> Solution:
    """Replace the factor of a solution by its statistics, and drop the constant target."""
    backend, xp, options = design.backend, design.xp, design.options
    failed = solution.status >= INVALID_DATA
    coef = backend.cast(xp.where(failed, 0.0, solution.coef), design.dtype)
    if residual is None:
        residual = design.residual_norm(coef, centre=options.intercept)
    else:  # a curve is taken to fit a constant, so that its R**2 is about the mean
        residual = join(backend, [residual, xp.zeros_like(residual)], -1)
    centred = design.residual_norm(None, centre=True)
    level = design.weight_root * design.means[1]
    whole = norm(backend, join(backend, [backend.cast(centred, design.dtype), level], -2))

    factor = backend.cast(
        xp.where(xp.all(failed, axis=-1, keepdims=True), 0.0, solution.factor), design.dtype
    )
    scale, cov, reach, trace, known = (
        _tall(design, factor, solution.known) if design.tall else _wide(design, factor)
    )
    used = backend.cast(xp.max(solution.rank, axis=-1, keepdims=True), design.real_dtype)
    if design.alpha is not None:
        used = xp.where(design.alpha > 0, trace, used)
    intercept_scale = norm(
        backend, join(backend, [reach, 1 / nonzero(backend, design.weight_root)], -2)
    )
    count = backend.cast(design.count, design.real_dtype)
    sums = Sums(count, used, residual, centred, whole, scale, cov, intercept_scale, known)
    own = Solution(*(part if options.intercept else part[..., :-1] for part in solution[:4]))
    return own._replace(stats=statistics(backend, options, sums, own.status))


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
        shrinkage = design.projected_gram(factor)
        left, pull = backend.multiply(left, shrinkage), backend.multiply(shrinkage, reach)
        used = backend.total(backend.diagonal(shrinkage))
    reach = root(backend, xp.abs(backend.inner(reach, pull)))
    return scale, backend.multiply(left, backend.adjoint(right)), reach, used, known


def _wide(design: Design, factor: Array) -> tuple[Array, ...]:
    """The coefficients are `T.mH @ b` for `T = F @ F.mH @ A`, so the covariance is `T.mH @ T`."""
    backend, xp = design.backend, design.xp
    basis = backend.matmul(backend.adjoint(factor), design.block())
    spread = backend.multiply(factor, basis)
    scale = norm(backend, spread)
    mean = design.means[0] if design.options.intercept else xp.zeros_like(basis[..., :1, :])
    reach = norm(backend, backend.multiply(spread, backend.adjoint(mean)))

    # Without a penalty `basis` is orthonormal, and the data determine what lies in its span.
    mean = mean / nonzero(backend, norm(backend, mean, -1))
    outside = backend.squares(mean, -1) - backend.squares(
        backend.multiply(basis, backend.adjoint(mean))
    )
    leverage = backend.squares(basis)
    known = join(backend, [1 - leverage, outside], -1).mT < epsilon(design.options.bits) ** 0.5
    if design.alpha is not None:
        known = known | (design.alpha > 0)
    cov = backend.gram(spread / nonzero(backend, scale))
    return scale.mT, cov, reach, xp.sum(leverage, axis=-1, keepdims=True), known
