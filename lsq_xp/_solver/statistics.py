"""The formulas of the statistics, from the sums that the portable code or a kernel measured."""

from functools import partial
from typing import NamedTuple

from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array, Options, Statistics, tree_map
from lsq_xp._solver.arrays import at_most, nonzero, norm, root
from lsq_xp._solver.limits import SUM_NOISE, epsilon
from lsq_xp._status import INVALID_DATA

# A design can fit a constant if it leaves a relative residual under this many eps.
CONSTANT_MISFIT = 256


class Sums(NamedTuple):
    """Norms are not squared, so that they stay in range.

    Without an intercept the norms have one more column, for a last target of ones.
    """

    count: Array  # (1, 1) usable rows
    used: Array  # (1, 1) degrees of freedom that the coefficients took
    residual: Array  # (1, K)
    centred: Array  # (1, K) norm of y about its mean
    whole: Array  # (1, K) and about zero
    # At unit noise the covariance is `scale * cov * scale.T`.
    scale: Array  # (M, 1)
    cov: Array  # (M, M)
    intercept_scale: Array  # (1, 1)
    known: Array  # (M + 1, 1) which coefficients the data determine, the intercept last


def statistics(backend: Backend, options: Options, sums: Sums, status: Array) -> Statistics:
    """NaN is put in by selection, never by arithmetic, so that it reaches no derivative."""
    xp, real_dtype = backend.xp, backend.floating(options.bits)
    # What centring leaves of a constant target is rounding, and no variance to explain.
    noise = max(2 * epsilon(options.bits), SUM_NOISE * epsilon(64)) * sums.whole
    residual, total = sums.residual, xp.where(sums.centred > noise, sums.centred, 0.0)
    if not options.intercept:
        constant = (
            residual[..., -1:] <= CONSTANT_MISFIT * epsilon(options.bits) * sums.whole[..., -1:]
        )
        residual, total = residual[..., :-1], xp.where(constant, total, sums.whole)[..., :-1]

    solved = status < INVALID_DATA
    dof = sums.count - sums.used - int(options.intercept)
    spare = solved & _spare(backend, options, dof, sums.used)
    sigma = residual / xp.sqrt(xp.where(spare, dof, 1.0))
    known, scale = sums.known[..., :-1, :] & spare, sums.scale * sigma
    deviation = root(backend, xp.abs(backend.diagonal(sums.cov)))
    cov = scale[..., None, :] * sums.cov[..., None] * scale[..., None, :, :]

    def given(condition: Array, value: Array) -> Array:
        dtype = options.dtype if backend.is_complex(value.dtype) else real_dtype
        return backend.cast(xp.where(condition, value, xp.nan), dtype)

    cov = given(known[..., None, :] & known[..., None, :, :], cov)
    intercept_stderr = None
    if options.intercept:
        intercept_stderr = given(sums.known[..., -1:, :] & spare, sigma * sums.intercept_scale)
    return Statistics(
        rss=given(solved, residual**2),
        dof=given(solved, xp.where(dof < 0, 0.0, dof)),
        sigma=given(spare, sigma),
        r2=given(solved & (total > 0), 1 - (residual / nonzero(backend, total)) ** 2),
        cov=xp.reshape(cov, (*cov.shape[:2], cov.shape[2] ** 2, cov.shape[4])),
        stderr=given(known, scale * deviation),
        intercept_stderr=intercept_stderr,
    )


def transformed(backend: Backend, stats: Statistics, scale: Array, matrix: Array) -> Statistics:
    """The statistics of `scale * (matrix @ coef)`, for a positive column and a real matrix."""
    xp, (*batch, order, targets) = backend.xp, stats.stderr.shape
    size = nonzero(backend, norm(backend, matrix, -1))
    scale, matrix = scale * size, backend.cast(matrix / size, stats.cov.dtype)
    unknown = xp.any(xp.isnan(stats.stderr), axis=-2, keepdims=True)
    cov = xp.where(unknown, 0.0, stats.cov)
    for _ in range(2):  # each side in turn
        cov = backend.matmul(matrix, xp.reshape(cov, (*batch, order, order * targets)))
        cov = xp.permute_dims(xp.reshape(cov, (*batch, order, order, targets)), (0, 1, 3, 2, 4))
    flat = (*batch, order**2, targets)
    stderr = scale * root(backend, xp.abs(xp.reshape(cov, flat)[..., :: order + 1, :]))
    cov = xp.reshape(scale[..., None, :] * cov * scale[..., None, :, :], flat)
    return stats._replace(
        cov=xp.where(unknown, xp.nan, cov), stderr=xp.where(unknown, xp.nan, stderr)
    )


def with_more_rows(
    backend: Backend, options: Options, stats: Statistics, rows: Array
) -> Statistics:
    """The statistics of a problem with the same sums, but this many more rows. It may be fewer."""
    xp, dof = backend.xp, stats.dof + rows
    spare = _spare(backend, options, dof, backend.full((), stats.stderr.shape[-2], dof.dtype))
    ratio = xp.where(spare, stats.dof, 1.0) / xp.where(spare, dof, 1.0)

    def scaled(power: float, value: Array) -> Array:
        return xp.where(spare, value * ratio**power, xp.nan)

    errors = tree_map(partial(scaled, 0.5), (stats.sigma, stats.stderr, stats.intercept_stderr))
    dof = xp.where(dof < 0, 0.0, dof)
    return Statistics(stats.rss, dof, errors[0], stats.r2, scaled(1, stats.cov), *errors[1:])


def _spare(backend: Backend, options: Options, dof: Array, used: Array) -> Array:
    """A penalised fit that nearly interpolates leaves a difference that is only rounding."""
    return dof > at_most(backend, used * epsilon(options.bits) ** 0.5, 0.5)
