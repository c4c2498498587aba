"""The statistics of a fit, from its sums."""

from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array, Options, Sums
from lsq_xp._solver.arrays import nonzero, real, root
from lsq_xp._solver.limits import epsilon
from lsq_xp._status import INVALID_DATA


def statistics(backend: Backend, options: Options, sums: Sums, status: Array) -> dict[str, Array]:
    """The fields of `Stats`, each with a last axis of targets.

    NaN is put in by selection, never by arithmetic, so that it reaches no derivative.
    """
    xp, real_dtype = backend.xp, backend.floating(options.bits)
    solved = status < INVALID_DATA
    dof = sums.count - sums.used
    # A penalised fit that nearly interpolates leaves a difference that is only rounding.
    spare = solved & (dof > xp.clip(sums.used * epsilon(options.bits) ** 0.5, max=0.5))
    sigma = sums.residual / xp.sqrt(xp.where(spare, dof, 1.0))
    known = sums.known[..., :-1, :] & spare
    scale = sums.scale * sigma
    deviation = root(backend, xp.abs(real(backend, xp.linalg.diagonal(sums.cov))))[..., None]
    cov = scale[..., None, :] * sums.cov[..., None] * scale[..., None, :, :]

    def given(condition: Array, value: Array) -> Array:
        dtype = options.dtype if backend.is_complex(value.dtype) else real_dtype
        return backend.cast(xp.where(condition, value, xp.nan), dtype)

    unexplained = (sums.residual / nonzero(backend, sums.total)) ** 2
    intercept_stderr = None
    if options.intercept:
        intercept_stderr = given(sums.known[..., -1:, :] & spare, sigma * sums.intercept_scale)[..., 0, :]
    return {
        "rss": given(solved, sums.residual**2)[..., 0, :],
        "dof": given(solved, xp.clip(dof, min=0.0))[..., 0, :],
        "sigma": given(spare, sigma)[..., 0, :],
        "r2": given(solved & (sums.total > 0), 1 - unexplained)[..., 0, :],
        "cov": given(known[..., None, :] & known[..., None, :, :], cov),
        "stderr": given(known, scale * deviation),
        "intercept_stderr": intercept_stderr,
    }
