"""The Gram rung for one small tall NumPy problem, in as few NumPy calls as it can be.

At this size the general path is all overhead. Like the fused kernels, this shares the ladder's
limits and hands back whatever it cannot vouch for, wrong calls included.
"""

import math
from typing import Any

import numpy as np

from lsq_xp._results import LinearFit
from lsq_xp._solver.limits import converged, gram_limits, in_range, rank_cutoff, trusted

# Sums here are not taken in runs, which is within the contract up to this length.
MOST_ROWS = 512
MOST_COLUMNS = 32
# When the residual's term of the error bound, squared, is this many times the other, the general
# path's precise gradient is worth two digits and more.
LOUD_RESIDUAL = 1e5
# Whatever it vouches for has full rank at this cut-off.
LARGEST_RCOND = 1e-7
_LIMITS = {bits: gram_limits(64, bits, rank_cutoff(bits, None), inverse=False) for bits in (32, 64)}


@np.errstate(all="ignore")
def solve_single(
    X: Any, y: Any, alpha: Any, weights: Any, intercept: bool, omit: bool, rough: bool = False
) -> LinearFit | None:
    """The fit, or `None` if the general path must take the call."""
    if not (type(X) is type(y) is np.ndarray and X.ndim == 2 and y.shape == X.shape[:1]):
        return None
    (rows, columns), dtype = X.shape, X.dtype
    if not (0 < columns <= rows <= MOST_ROWS and columns <= MOST_COLUMNS):
        return None
    if not (
        dtype.char in "df"
        and y.dtype.char == dtype.char
        and type(alpha) in (float, int)
        and alpha >= 0
    ):
        return None
    if weights is not None and not (
        type(weights) is np.ndarray and weights.shape == y.shape and weights.dtype.kind in "fiub"
    ):
        return None
    limits = _LIMITS[dtype.itemsize * 8]

    data = np.empty((columns + 1, rows))
    data[:-1], data[-1] = X.T, y
    if omit and weights is None:
        data = data[:, ~np.isnan(data).any(axis=0)]
        rows = data.shape[1]
    a, b = data[:-1], data[-1]
    if intercept:
        total = rows if weights is None else float(weights.sum(dtype=float))
        if not in_range(total, limits):
            return None
        means = (data.sum(axis=1) if weights is None else data.dot(weights)) / total
        data -= means[:, None]
    if weights is not None:
        roots = np.sqrt(weights, dtype=float)
        data *= roots
    moments = data.dot(data.T)
    if alpha:
        moments.flat[: -1 : columns + 2] += alpha
    squares = moments.diagonal()
    listed = squares.tolist()
    if not (in_range(min(listed), limits) and in_range(sum(listed), limits)):
        return None
    try:
        inverse = np.linalg.inv(np.linalg.cholesky(moments[:-1, :-1], upper=True))
    except np.linalg.LinAlgError:
        return None
    inverse, diagonal = inverse.dot(inverse.T), squares[:-1]
    inflation = inverse.diagonal()
    condition = raw = columns * float(inflation.dot(diagonal))
    if intercept:
        raw += columns * total * float(inflation.dot(means[:-1] ** 2))
    if not trusted(condition, raw, limits):
        return None

    coef = inverse.dot(moments[-1, :-1])
    residual = b - coef.dot(a)
    gradient = a.dot(residual)
    change = inverse.dot(gradient - alpha * coef if alpha else gradient)
    coef += change
    moved, size = float((change * diagonal).dot(change)), float((coef * diagonal).dot(coef))
    misfit = float(residual.dot(residual))
    loud = not rough and condition * misfit > LOUD_RESIDUAL * size
    if loud or not converged(moved, size, misfit, condition, columns, limits):
        return None
    level: Any = 0.0
    if intercept:
        level = residual.sum() if weights is None else residual.dot(roots)
        level = means[-1] - means[:-1].dot(coef) + level / total
    coef, level = coef.astype(dtype.char, copy=False), np.array(level, dtype.char)
    if dtype.char == "f" and not math.isfinite(coef.sum() + level):
        return None
    return LinearFit(
        coef, level, np.array(columns, np.int32), np.array(0, np.int32), None, "primal", False
    )
