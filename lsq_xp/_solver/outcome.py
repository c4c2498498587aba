"""Turning what a rung computed into a `Solution`: the status, and NaN where there is no answer."""

from lsq_xp._problem import Array, Solution
from lsq_xp._solver.design import Design
from lsq_xp._status import DOUBTFUL, INVALID_DATA, NO_DATA, OK, RANK_DEFICIENT


def full_rank(design: Design) -> Array:
    """The rank of a problem that is not deficient. The rows of a penalty count."""
    columns = design.backend.full((1, 1, 1, 1), design.columns, design.xp.int32)
    if design.tall:
        return columns
    rows = design.count - int(design.options.intercept)
    return rows if design.alpha is None else design.xp.where(design.alpha > 0, columns, rows)


def conclude(
    design: Design,
    coef: Array,
    intercept: Array | None,
    factor: Array | None,
    *,
    invalid: Array,
    doubtful: Array | None = None,
    lost: Array | None = None,
    known: Array | None = None,
) -> Solution:
    """Assemble a solution of new, full-sized arrays. `lost` is the shortfall in rank."""
    backend, xp, options = design.backend, design.xp, design.options
    shape = (*design.batch, 1, coef.shape[-1])
    status, rank = backend.full(shape, OK, xp.int32), full_rank(design)

    coef = backend.cast(coef, options.dtype)
    if intercept is None:
        intercept = backend.full(shape, 0.0, options.dtype)
    intercept = backend.cast(intercept, options.dtype)
    # An answer too large for the caller's precision is no answer.
    overflow = ~(xp.all(xp.isfinite(coef), axis=-2, keepdims=True) & xp.isfinite(intercept))
    if doubtful is None:
        invalid = invalid | overflow
    else:
        status = xp.where(doubtful | overflow, DOUBTFUL, status)
    if lost is not None:
        deficient = lost > 0
        if design.alpha is not None:
            # A penalty too small to survive rounding gives its limit, the minimum norm. But a wide
            # problem can also have lost a column beside a huge one, and must be looked at again.
            if not design.tall:
                status = xp.where(deficient & (design.alpha > 0), DOUBTFUL, status)
            deficient = deficient & (design.alpha == 0)
        status, rank = xp.where(deficient, RANK_DEFICIENT, status), rank - lost
    status = xp.where(design.count == 0, NO_DATA, xp.where(invalid, INVALID_DATA, status))

    failed = status >= INVALID_DATA
    if options.factor:
        square = (*design.batch, design.order, design.order)
        dtype = design.dtype if options.measure else options.dtype  # statistics keep spare digits
        factor = backend.cast(factor, dtype) + backend.full(square, 0.0, dtype)
    if options.stats and design.tall:
        everything = backend.full((*design.batch, design.columns + 1, 1), True, xp.bool)
        known = everything if known is None else everything & known
    whole = tuple(coef.shape[:2]) == design.batch and backend.looks and backend.certainly(~failed)
    return Solution(
        coef=coef if whole else xp.where(failed, xp.nan, coef),
        intercept=xp.where(failed, xp.nan, intercept) if options.intercept else intercept,
        rank=xp.where(failed, 0, rank),
        status=status,
        factor=factor if options.factor else None,
        known=known if options.stats and design.tall else None,
    )
