"""One pass over a very tall narrow problem, with a stretch of its rows in each lane."""

from lsq_xp._fused import lanes
from lsq_xp._fused.algebra import LINE, add_gram, fill, matvec
from lsq_xp._fused.job import Job, kernel
from lsq_xp._fused.lanes import WIDTH, splat, where
from lsq_xp._fused.panel import load, standardise, weigh


@kernel
def sweep(job: Job, scratch: int, start: int, stop: int) -> None:
    """Sum over the rows `start` to `stop`, at the residual of the coefficients in `solution`.

    The targets in the panel become residuals. `gradient` gets a row for each of them, and a last
    for the roots of the weights, of products with every column of the panel. `raw` gets the sums of
    their magnitudes, then the count of usable rows. The caller adds the lanes together.
    """
    work = lanes.pointer(scratch)
    columns, targets, pitch = job.columns, job.targets, job.pitch
    width = columns + targets
    panel, products, fitted = work + job.panel, work + job.change, work + job.residual
    sums, magnitudes = work + job.gradient, work + job.raw
    X, y, weights = job.X, job.y, job.weights
    fill(work + job.gram, job.with_gram * columns * job.gram_pitch, 0.0)
    fill(sums, (targets + 1) * pitch, 0.0)
    fill(magnitudes, targets + 1, 0.0)

    while start < stop:
        left = stop - start
        rows = job.rows if left >= WIDTH * job.rows else left // WIDTH if left >= WIDTH else 1
        last = WIDTH - 1 if left >= WIDTH else left - 1
        load(panel, pitch, X, start * X.row, rows * X.row, last, rows, columns)
        load(panel + columns, pitch, y, start * y.row, rows * y.row, last, rows, targets)
        if weights.address:
            load(
                panel + width,
                pitch,
                weights,
                start * weights.row,
                rows * weights.row,
                last,
                rows,
                1,
            )
        if weights.address or job.omit or rows != job.rows or last != WIDTH - 1:
            live = where(lanes.lane_numbers() <= float(last), splat(1.0), splat(0.0))
            magnitudes[targets] += weigh(job, panel, rows, live)[0]
        else:
            magnitudes[targets] += float(rows)
            for i in range(rows):
                panel[i * pitch + width] = splat(1.0)
        if weights.address | job.centre:
            standardise(job, panel, rows, work + job.mean)

        job.ahead = X.address + (start + WIDTH * rows) * X.row
        job.ahead_y = y.address + (start + WIDTH * rows) * y.row
        if job.with_gram:
            add_gram(job, work + job.gram, columns, panel, 1, pitch, rows)
        for k in range(targets + job.with_means):
            target = panel + (columns + k)
            if job.with_coef:
                matvec(
                    job,
                    fitted,
                    rows,
                    panel,
                    pitch,
                    1,
                    work + (job.solution + k * pitch),
                    1,
                    columns,
                )
                for i in range(rows):
                    lanes.prefetch(job.ahead_y + i * LINE)
                    target[i * pitch] -= fitted[i]
            elif k < targets:
                magnitude = splat(0.0)
                for i in range(rows):
                    lanes.prefetch(job.ahead_y + i * LINE)
                    magnitude += abs(target[i * pitch])
                magnitudes[k] += magnitude
            matvec(job, products, width + 1, panel, 1, pitch, target, pitch, rows)
            for j in range(width + 1):
                sums[k * pitch + j] += products[j]
        start += rows * (last + 1)
