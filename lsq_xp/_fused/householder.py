"""Householder QR of a stack of tall matrices, for which LAPACK works one column at a time.

Unlike the other kernels, this one puts consecutive rows of one matrix in the lanes. Columns are
taken four at a time, and stay in the cache while every earlier reflector passes over them.
"""

from lsq_xp._fused import lanes
from lsq_xp._fused.algebra import fill
from lsq_xp._fused.job import Job, Operand, kernel, routine
from lsq_xp._fused.lanes import WIDTH, Lanes, Pointer, across, splat, sqrt, where
from lsq_xp._fused.panel import load

# Terms that a lane adds before it starts afresh. On repeated data their errors share a sign, and
# must stay well under the rank cut-off.
SHORT_RUN = 16
# A sum of magnitudes is scaled down by the first of these, and kept above the second, so that it
# and its reciprocal are finite.
SHRINK, TINY = 2.0**-32, 2.0**-1020


@routine
def _rows_of(vector: int) -> Lanes:
    return lanes.lane_numbers() + float(vector * WIDTH)


@routine
def _reflect(job: Job, work: Pointer, group: Pointer, first: int, count: int, step: int) -> None:
    """Apply `count` reflectors to four columns. One pass ends a reflector and starts the next."""
    pitch, height = job.pitch, (job.rows + WIDTH - 1) // WIDTH
    c0, c1, c2, c3 = group, group + pitch, group + 2 * pitch, group + 3 * pitch
    w0 = w1 = w2 = w3 = zero = splat(0.0)
    ending = first
    for turn in range(count + (count > 0)):
        starting = first + turn * step if turn < count else ending
        old, new = work + ending * pitch, work + starting * pitch
        t0 = t1 = t2 = t3 = zero
        i = (ending if ending < starting else starting) // WIDTH
        while i < height:
            s0 = s1 = s2 = s3 = zero
            stop = i + SHORT_RUN if height - i > SHORT_RUN else height
            while i < stop:
                u, v = old[i], new[i]
                x0, x1, x2, x3 = c0[i] - u * w0, c1[i] - u * w1, c2[i] - u * w2, c3[i] - u * w3
                c0[i], c1[i], c2[i], c3[i] = x0, x1, x2, x3
                s0, s1, s2, s3 = s0 + v * x0, s1 + v * x1, s2 + v * x2, s3 + v * x3
                i += 1
            t0, t1, t2, t3 = t0 + s0, t1 + s1, t2 + s2, t3 + s3
        tau, ending = work[job.diagonal + starting], starting
        w0, w1, w2, w3 = across(t0) * tau, across(t1) * tau, across(t2) * tau, across(t3) * tau


@routine
def _make_reflector(job: Job, work: Pointer, column: Pointer, j: int) -> Lanes:
    """Store the reflector that clears a column below row j. Return what it leaves in that row."""
    height, top = (job.rows + WIDTH - 1) // WIDTH, j // WIDTH
    vector, zero, on_diagonal = work + j * job.pitch, splat(0.0), _rows_of(top) == float(j)
    fill(vector, top, 0.0)
    size = zero
    for i in range(top, height):
        entry = where(_rows_of(i) >= float(j), column[i], zero)
        vector[i] = entry
        size += abs(entry) * SHRINK
    size = across(size) + TINY
    unit, total, run = splat(1.0) / size, zero, zero
    for i in range(top, height):
        entry = vector[i] * unit
        run += entry * entry
        if i % SHORT_RUN == 0:
            total, run = total + run, zero
    norm, head = sqrt(across(total + run)), across(where(on_diagonal, vector[top] * unit, zero))
    norm, empty = where(head >= 0.0, norm, zero - norm), norm == 0.0
    factor = where(empty, zero, splat(1.0) / (head + norm))
    for i in range(top, height):
        vector[i] = vector[i] * unit * factor
    vector[top] = where(on_diagonal, splat(1.0), vector[top])
    work[job.diagonal + j] = where(empty, zero, (head + norm) / norm)
    return zero - norm * size


@routine
def _write(out: Operand, index: int, j: int, vector: int, value: Lanes) -> None:
    """The outputs are transposed, and padded to whole vectors."""
    place = out.address + index * out.problem + j * out.row + vector * WIDTH * 8
    lanes.scatter64(place, 8, WIDTH - 1, value)


@kernel
def factor_stack(job: Job, scratch: int, start: int, stop: int) -> None:
    """`X` holds the transposed matrices. `square` gets each R, and `coef`, if given, each Q."""
    work, X, zero = lanes.pointer(scratch), job.X, splat(0.0)
    rows, columns, pitch = job.rows, job.columns, job.pitch
    height, groups = (rows + WIDTH - 1) // WIDTH, (columns + 3) // 4
    panel = work + 4 * pitch  # a reflector takes the place of a column that is done with
    for index in range(start, stop):
        fill(panel + columns * pitch, (4 * groups - columns) * pitch, 0.0)
        for i in range(height):
            last = WIDTH - 1 if i + 1 < height else rows - 1 - i * WIDTH
            place = index * X.problem + i * WIDTH * X.column
            load(panel + i, pitch, X, place, X.column, last, columns, 1)
        real = _rows_of(height - 1) <= float(rows - 1)
        for j in range(columns):
            panel[j * pitch + height - 1] = where(real, panel[j * pitch + height - 1], zero)
        for j in range(columns):
            group, column = panel + (j & ~3) * pitch, panel + j * pitch
            _reflect(job, work, group, j - 1 if j & 3 else 0, 1 if j & 3 else j, 1)
            pivot = _make_reflector(job, work, column, j)
            for i in range(j // WIDTH + 1):
                lower = where(_rows_of(i) == float(j), pivot, zero)
                _write(job.square, index, j, i, where(_rows_of(i) >= float(j), lower, column[i]))
        group = work + columns * pitch
        for turn in range(groups if job.coef.address else 0):
            first = 4 * turn
            count = 4 if columns - first > 4 else columns - first
            fill(group, 4 * pitch, 0.0)
            for j in range(first, first + count):
                one = where(_rows_of(j // WIDTH) == float(j), splat(1.0), zero)
                group[(j - first) * pitch + j // WIDTH] = one
            _reflect(job, work, group, first + count - 1, first + count, -1)
            for k in range(count):
                for i in range(height):
                    _write(job.coef, index, first + k, i, group[k * pitch + i])
