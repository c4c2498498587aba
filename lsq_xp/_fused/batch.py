"""The Gram rung for a batch of small problems, each read from memory once.

It follows `_solver/gram.py` step for step and shares its limits. A problem that it cannot vouch for
is marked doubtful and goes back to the portable ladder.
"""

from lsq_xp._fused import lanes
from lsq_xp._fused.algebra import LINE, add_gram, dot, fill, invert_cholesky, matvec
from lsq_xp._fused.job import Job, kernel, routine
from lsq_xp._fused.lanes import WIDTH, Lanes, Mask, Pointer, any_lane, splat, where
from lsq_xp._fused.panel import load, standardise, store, weigh
from lsq_xp._fused.shared import form_common, reweigh_common
from lsq_xp._fused.spread import store_covariance, store_norms
from lsq_xp._solver import limits
from lsq_xp._status import DOUBTFUL, INVALID_DATA, NO_DATA, OK

in_range, trusted = routine(limits.in_range), routine(limits.trusted)
converged = routine(limits.converged)
MAX_SOLVES, SMALL_ROW = limits.MAX_SOLVES, limits.SMALL_ROW
NAN = float("nan")


@routine
def _read(job: Job, work: Pointer, first: int, last: int) -> tuple[Lanes, Lanes, Lanes]:
    """Fill the panel. Return each problem's penalty, count of usable rows and total weight."""
    rows, columns, pitch = job.rows, job.columns, job.pitch
    width = columns + job.targets
    panel, mean, share = work + job.panel, work + job.mean, work + job.residual
    X, y, weights = job.X, job.y, job.weights
    load(panel, pitch, X, first * X.problem, X.problem, last, rows, columns)
    load(panel + columns, pitch, y, first * y.problem, y.problem, last, rows, job.targets)
    if weights.address:
        load(panel + width, pitch, weights, first * weights.problem, weights.problem, last, rows, 1)

    alpha, count = splat(0.0), splat(rows)
    total = count
    if job.alpha.address:
        stride = job.alpha.problem
        alpha = lanes.gather64(job.alpha.address + first * stride, stride, last)
    if weights.address | job.omit:
        count, total = weigh(job, panel, rows, splat(1.0))
    if job.centre:
        reciprocal = splat(1.0) / total
        for i in range(rows):
            share[i] = panel[i * pitch + width] * reciprocal
        matvec(job, mean, width, panel, 1, pitch, share, 1, rows)
    if weights.address | job.centre:
        standardise(job, panel, rows, mean)
    return alpha, count, total


@routine
def _factor(job: Job, work: Pointer, alpha: Lanes, total: Lanes) -> tuple[Lanes, Mask, Mask]:
    """Factor the Gram matrix. Return its condition, who can trust it, who is invalid."""
    rows, columns, pitch, gram_pitch = job.rows, job.columns, job.pitch, job.gram_pitch
    panel, gram, inverse = work + job.panel, work + job.gram, work + job.inverse
    mean, diagonal, raw = work + job.mean, work + job.diagonal, work + job.raw
    roots, change = panel + (columns + job.targets), work + job.change
    primal, larger = job.primal, rows >= columns and not job.primal
    order, length, across, along = (
        (columns, rows, 1, pitch) if primal else (rows, columns, pitch, 1)
    )

    safe = in_range(total, job)
    if job.shared:
        safe &= reweigh_common(job, work, alpha, total)
    else:
        fill(gram, order * gram_pitch, 0.0)
        add_gram(job, gram, order, panel, across, along, length)
    trace = offset = splat(0.0)
    for j in range(order):
        trace += gram[j * gram_pitch + j]
    invalid = (trace != trace) & ~(total <= job.smallest)

    if job.centre and not primal:
        offset = dot(mean, 1, mean, 1, columns)
        matvec(job, change, rows, panel, pitch, 1, mean, 1, columns)
        # Centring leaves the roots of the weights as a null vector. Give it an average eigenvalue.
        lift = trace / (total * float(rows))
        for i in range(rows):
            root = roots[i * pitch]
            shifted = root * root * offset
            uncentred = gram[i * gram_pitch + i] + root * change[i] * 2.0 + shifted + alpha
            if not larger:
                safe &= uncentred * SMALL_ROW >= shifted
            for j in range(i + 1):
                gram[i * gram_pitch + j] += lift * root * roots[j * pitch]
    for j in range(order):
        entry = gram[j * gram_pitch + j] + alpha
        if primal:
            raw[j] = entry + total * mean[j] * mean[j]
        else:
            root = roots[j * pitch]
            entry = where(root == 0.0, splat(1.0), entry)
            raw[j] = entry + root * root * offset
        diagonal[j] = entry
        safe &= in_range(entry, job)

    invert_cholesky(job, inverse, work + job.lower, gram, diagonal, order, gram_pitch, change)
    if larger:  # as in `_trust_penalty`
        spread = trace / alpha + float(rows)
        safe &= trusted(spread, spread + total * offset / alpha, job) & in_range(alpha, job)
        return spread * spread, safe, invalid
    condition = raw_condition = splat(0.0)
    for j in range(order):
        column = inverse + (j * gram_pitch + j)
        entry = dot(column, gram_pitch, column, gram_pitch, order - j) * float(order)
        condition += entry * diagonal[j]
        raw_condition += entry * raw[j]
    return condition, safe & trusted(condition, raw_condition, job), invalid


@routine
def _solve(
    job: Job, work: Pointer, target: Pointer, alpha: Lanes, condition: Lanes, safe: Mask
) -> tuple[Mask, Mask, Lanes]:
    """Solve and refine for one target.

    Return who converged, whose target is invalid, and the weighted sum of the residuals.
    """
    rows, columns, pitch, gram_pitch = job.rows, job.columns, job.pitch, job.gram_pitch
    panel, inverse, diagonal = work + job.panel, work + job.inverse, work + job.diagonal
    solution, residual = work + job.solution, work + job.residual
    half, change, product = work + job.half, work + job.change, work + job.gradient
    primal = job.primal
    order = columns if primal else rows
    unknown, gradient = (solution, product) if primal else (work + job.dual, residual)

    zero = size = misfit = level = magnitude = splat(0.0)
    for i in range(rows):
        lanes.prefetch(job.ahead_y + i * LINE)
        residual[i] = target[i * pitch]
        magnitude += abs(residual[i])
    safe &= in_range(magnitude * magnitude, job) | (magnitude == 0.0)
    fill(solution, columns, 0.0)
    fill(unknown, order, 0.0)

    active = safe
    for turn in range(MAX_SOLVES):
        if turn:
            matvec(job, residual, rows, panel, pitch, 1, solution, 1, columns)
            misfit = zero
            for i in range(rows):
                entry = target[i * pitch] - residual[i]
                residual[i] = entry
                misfit += entry * entry
        if job.centre:
            entry = dot(panel + (columns + job.targets), pitch, residual, 1, rows)
            level = where(active, entry, level)
        if primal:
            matvec(job, gradient, columns, panel, 1, pitch, residual, 1, rows)
        for j in range(order):
            gradient[j] -= alpha * unknown[j]
        matvec(job, half, order, inverse, gram_pitch, 1, gradient, 1, order)
        matvec(job, change, order, inverse, 1, gram_pitch, half, 1, order)
        step = scaled_size = zero
        for j in range(order):
            entry = where(active, change[j], zero)
            change[j] = entry
            unknown[j] += entry
            step += entry * entry * diagonal[j] if primal else half[j] * half[j]
            scaled_size += unknown[j] * unknown[j] * diagonal[j]
        if primal:
            size = scaled_size
        else:
            matvec(job, product, columns, panel, 1, pitch, change, 1, rows)
            for j in range(columns):
                solution[j] += product[j]
            if not turn:
                size = step if rows < columns else dot(target, pitch, target, pitch, rows) / alpha
            misfit = zero
            safe &= in_range(size, job) | (magnitude == 0.0)
        active &= safe & ~converged(step, size, misfit, condition, float(order), job)
        if not any_lane(active):
            break
    return safe & ~active, magnitude != magnitude, level


@kernel
def solve_batch(job: Job, scratch: int, start: int, stop: int) -> None:
    """Solve the problems `start` to `stop`, with the memory at the address `scratch`."""
    work = lanes.pointer(scratch)
    rows, columns, X = job.rows, job.columns, job.X
    panel, mean, solution = work + job.panel, work + job.mean, work + job.solution
    zero, failed = splat(0.0), splat(NAN)
    if job.shared == 1:  # once for each thread
        form_common(job, work)
        job.shared = 2
    first = start
    while first < stop:
        last = WIDTH - 1 if stop - first > WIDTH else stop - first - 1
        alpha, count, total = _read(job, work, first, last)
        job.ahead = X.address + (first + WIDTH) * X.problem
        job.ahead_y = job.y.address + (first + WIDTH) * job.y.problem
        condition, safe, invalid = _factor(job, work, alpha, total)
        rank = splat(columns)
        if rows < columns:
            rank = where(alpha == 0.0, count - float(job.centre), rank)

        if job.with_sums:
            reach, used = store_covariance(job, work, first, last)
            store(job.totals, first, last, 0, 0, count)
            store(job.totals, first, last, 1, 0, where(alpha == 0.0, rank, used))
            store(job.totals, first, last, 2, 0, reach + splat(1.0) / total)
        elif job.square.address:
            order = columns if rows >= columns else rows
            for i in range(order):
                for j in range(order):
                    store(job.square, first, last, j, i, work[job.inverse + i * job.gram_pitch + j])

        # For R**2 the weights' column is a last target: the constant.
        for k in range(job.targets + (job.with_sums & ~job.centre)):
            solved, bad, level = _solve(job, work, panel + (columns + k), alpha, condition, safe)
            if job.with_sums:
                store_norms(job, work, first, last, k, total)
            if k == job.targets:
                break
            size = level = mean[columns + k] - dot(mean, 1, solution, 1, columns) + level / total
            for j in range(columns):
                size = abs(size) + abs(solution[j])
            solved &= size <= job.ceiling
            for j in range(columns):
                store(job.coef, first, last, j, k, where(solved, solution[j], failed))
            if job.centre:
                store(job.intercept, first, last, 0, k, where(solved, level, failed))
            status = where(solved, splat(OK), splat(DOUBTFUL))
            status = where(invalid | bad, splat(INVALID_DATA), status)
            status = where(count == 0.0, splat(NO_DATA), status)
            out = job.status
            place = first * out.problem + k * out.column
            lanes.scatter_int(out.address + place, out.problem, last, status)
            lanes.scatter_int(
                job.rank.address + place, out.problem, last, where(solved, rank, zero)
            )
        first += WIDTH
