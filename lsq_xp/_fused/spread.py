"""The statistics of a group of tall problems, while their data are still in the panel."""

from lsq_xp._fused.algebra import dot, matvec
from lsq_xp._fused.job import Job, routine
from lsq_xp._fused.lanes import Lanes, Pointer, splat
from lsq_xp._fused.panel import store


@routine
def store_norms(job: Job, work: Pointer, first: int, last: int, k: int, total: Lanes) -> None:
    """Write the squared norms of a target's residual, and of it about its mean and about zero."""
    rows, columns, pitch = job.rows, job.columns, job.pitch
    panel, fitted = work + job.panel, work + job.residual
    target, roots = panel + (columns + k), panel + (columns + job.targets)
    matvec(job, fitted, rows, panel, pitch, 1, work + job.solution, 1, columns)
    mean = dot(roots, pitch, target, pitch, rows) / total
    misfit = level = spread = splat(0.0)
    for i in range(rows):
        entry, root = target[i * pitch], roots[i * pitch]
        residual, deviation = entry - fitted[i], entry - root * mean
        misfit += residual * residual
        level += residual * root
        spread += deviation * deviation
    if job.centre:
        misfit = abs(misfit - level * (level / total))
    store(job.norms, first, last, 0, k, misfit)
    store(job.norms, first, last, 1, k, spread)
    mean += work[job.mean + columns + k]  # what centring has already taken
    store(job.norms, first, last, 2, k, spread + mean * mean * total)


@routine
def store_covariance(job: Job, work: Pointer, first: int, last: int) -> tuple[Lanes, Lanes]:
    """Write the covariance at unit noise, `H^-1 G H^-1` for `H = G + alpha`.

    Return its quadratic form in the means, and the trace of `G H^-1` if there is a penalty.
    """
    order, pitch = job.columns, job.gram_pitch
    gram, inverse, mean = work + job.gram, work + job.inverse, work + job.mean
    half, column, shrunk = work + job.half, work + job.change, work + job.gradient
    penalised = job.alpha.address != 0
    for i in range(order if penalised else 0):
        for j in range(i):
            gram[j * pitch + i] = gram[i * pitch + j]
    reach = used = splat(0.0)
    for j in range(order):
        matvec(job, column, order, inverse, 1, pitch, inverse + j, pitch, order)
        if penalised:
            matvec(job, shrunk, order, gram, pitch, 1, column, 1, order)
            used += shrunk[j]
            matvec(job, half, order, inverse, pitch, 1, shrunk, 1, order)
            matvec(job, column, order, inverse, 1, pitch, half, 1, order)
        for i in range(order):
            store(job.square, first, last, i, j, column[i])
            reach += column[i] * mean[i] * mean[j]
    return reach, used
