"""The dual Gram matrices of problems that share a design, as in `SharedDesign`."""

from lsq_xp._fused.algebra import add_gram, dot, fill, matvec
from lsq_xp._fused.job import Job, routine
from lsq_xp._fused.lanes import Lanes, Mask, Pointer, splat
from lsq_xp._fused.panel import load
from lsq_xp._solver.limits import LARGEST_SHIFT


@routine
def form_common(job: Job, work: Pointer) -> None:
    """Form the product of the design with itself, about its plain mean if there is an intercept."""
    rows, columns, pitch, gram_pitch = job.rows, job.columns, job.pitch, job.gram_pitch
    panel, common = work + job.panel, work + job.common
    load(panel, pitch, job.X, 0, 0, 0, rows, columns)
    for j in range(columns if job.centre else 0):
        mean = splat(0.0)
        for i in range(rows):
            mean += panel[i * pitch + j] / float(rows)
        for i in range(rows):
            panel[i * pitch + j] -= mean
    add_gram(job, common, rows, panel, pitch, 1, columns)
    for i in range(rows):
        for j in range(i):
            common[j * gram_pitch + i] = common[i * gram_pitch + j]


@routine
def reweigh_common(job: Job, work: Pointer, alpha: Lanes, total: Lanes) -> Mask:
    """Centre and weigh that product for each problem. Return whose kept its digits."""
    rows, pitch, gram_pitch = job.rows, job.pitch, job.gram_pitch
    common, gram, pull = work + job.common, work + job.gram, work + job.change
    roots, share = work + (job.panel + job.columns + job.targets), work + job.residual
    offset = splat(0.0)
    fill(pull, rows, 0.0)
    if job.centre:  # `share` still holds each row's share of the weight
        matvec(job, pull, rows, common, gram_pitch, 1, share, 1, rows)
        offset = dot(pull, 1, share, 1, rows)
    sound = total == total
    for i in range(rows):
        root, row = roots[i * pitch], i * gram_pitch
        for j in range(i + 1):
            entry = common[row + j] - pull[i] - pull[j] + offset
            gram[row + j] = entry * root * roots[j * pitch]
        sound &= root * root * offset <= (gram[row + i] + alpha) * LARGEST_SHIFT
    return sound
