"""Dense linear algebra on one matrix in each lane.

Products work on four outputs at a time. They read and write up to three vectors past the end of a
row or vector, so every work area is padded, and what lands there is never used.
"""

from lsq_xp._fused.job import Job, routine
from lsq_xp._fused.lanes import Lanes, Pointer, prefetch, splat, sqrt

# Long sums are added up in stretches of this many terms, which bounds their rounding error and
# keeps a stretch of a narrow panel in the first-level cache.
STRETCH = 64
# Bytes in a cache line. Each turn of an inner loop prefetches the next line from `job.ahead`, so
# the next group of problems arrives while this one is worked on.
LINE = 64


@routine
def fill(out: Pointer, count: int, value: float) -> None:
    for i in range(count):
        out[i] = splat(value)


@routine
def dot(a: Pointer, a_step: int, b: Pointer, b_step: int, count: int) -> Lanes:
    total = splat(0.0)
    for i in range(count):
        total += a[i * a_step] * b[i * b_step]
    return total


@routine
def matvec(
    job: Job, out: Pointer, count: int, matrix: Pointer, across: int, along: int, vector: Pointer,
    step: int, length: int,
) -> None:  # fmt: skip
    """`out[i] = sum(matrix[i * across + j * along] * vector[j * step] for j in range(length))`."""
    zero = splat(0.0)
    i, ahead = 0, job.ahead
    while i < count:
        t0 = t1 = t2 = t3 = zero
        a, v, left = matrix + i * across, vector, length
        while left > 0:
            s0 = s1 = s2 = s3 = zero
            stop = left - STRETCH if left > STRETCH else 0
            while left > stop:
                prefetch(ahead)
                x = v[0]
                s0 += a[0] * x
                s1 += a[across] * x
                s2 += a[2 * across] * x
                s3 += a[3 * across] * x
                a, v, left, ahead = a + along, v + step, left - 1, ahead + LINE
            t0, t1, t2, t3 = t0 + s0, t1 + s1, t2 + s2, t3 + s3
        out[i], out[i + 1], out[i + 2], out[i + 3] = t0, t1, t2, t3
        i += 4
    job.ahead = ahead


@routine
def _add_row(out: Pointer, s0: Lanes, s1: Lanes, s2: Lanes, s3: Lanes) -> None:
    out[0] += s0
    out[1] += s1
    out[2] += s2
    out[3] += s3


@routine
def add_gram(
    job: Job, out: Pointer, order: int, matrix: Pointer, across: int, along: int, length: int
) -> None:
    """Add the lower triangle of a Gram matrix to `out`, in 4 x 4 tiles held in registers."""
    tiles, pitch, ahead = (order + 3) >> 2, job.gram_pitch, job.ahead
    for stretch in range((length + STRETCH - 1) // STRETCH):
        start = stretch * STRETCH
        terms = STRETCH if length - start > STRETCH else length - start
        for i in range(tiles):
            for j in range(i + 1):
                s00 = s01 = s02 = s03 = s10 = s11 = s12 = s13 = splat(0.0)
                s20 = s21 = s22 = s23 = s30 = s31 = s32 = s33 = s00
                a = matrix + (start * along + 4 * i * across)
                b = matrix + (start * along + 4 * j * across)
                for _ in range(terms):
                    prefetch(ahead)
                    prefetch(ahead + LINE)
                    b0, b1, b2, b3 = b[0], b[across], b[2 * across], b[3 * across]
                    x = a[0]
                    s00, s01, s02, s03 = s00 + x * b0, s01 + x * b1, s02 + x * b2, s03 + x * b3
                    x = a[across]
                    s10, s11, s12, s13 = s10 + x * b0, s11 + x * b1, s12 + x * b2, s13 + x * b3
                    x = a[2 * across]
                    s20, s21, s22, s23 = s20 + x * b0, s21 + x * b1, s22 + x * b2, s23 + x * b3
                    x = a[3 * across]
                    s30, s31, s32, s33 = s30 + x * b0, s31 + x * b1, s32 + x * b2, s33 + x * b3
                    a, b, ahead = a + along, b + along, ahead + 2 * LINE
                tile = out + 4 * (i * pitch + j)
                _add_row(tile, s00, s01, s02, s03)
                _add_row(tile + pitch, s10, s11, s12, s13)
                _add_row(tile + 2 * pitch, s20, s21, s22, s23)
                _add_row(tile + 3 * pitch, s30, s31, s32, s33)
    job.ahead = ahead


@routine
def invert_cholesky(
    job: Job, inverse: Pointer, lower: Pointer, gram: Pointer, diagonal: Pointer, order: int,
    pitch: int, work: Pointer,
) -> None:  # fmt: skip
    """Invert the Cholesky factor of `gram`, read with `diagonal` in place of its own.

    A failure leaves NaN or infinity in that lane. The upper triangle of `inverse` must be zero.
    """
    for j in range(order):
        row = lower + j * pitch
        matvec(job, work, order - j, row, pitch, 1, row, 1, j)
        reciprocal = splat(1.0) / sqrt(diagonal[j] - work[0])
        for i in range(j + 1, order):
            lower[i * pitch + j] = (gram[i * pitch + j] - work[i - j]) * reciprocal
        i = 0
        while i < j:  # four columns at a time, from where they leave the zeros
            matvec(job, work + i, 4, inverse + (i * pitch + i), 1, pitch, row + i, 1, j - i)
            i += 4
        for i in range(j):
            inverse[j * pitch + i] = work[i] * reciprocal * -1.0
        inverse[j * pitch + j] = reciprocal
