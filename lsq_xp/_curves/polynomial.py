"""Polynomials, fitted in Chebyshev's basis over the range of x and reported in powers of x."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from lsq_xp import _checks
from lsq_xp._backends.base import Backend
from lsq_xp._batch import Batch, one_by_one
from lsq_xp._curves.design import in_groups, solve_embedded
from lsq_xp._curves.frame import frame_of, in_frame
from lsq_xp._curves.result import CoefficientFit, adopted, fields
from lsq_xp._curves.series import Samples, Series
from lsq_xp._layout import Layout, with_axes
from lsq_xp._lazy import takes_dask
from lsq_xp._prediction import product
from lsq_xp._problem import Array, Options, Problem, Solution, tree_map
from lsq_xp._results import Stats
from lsq_xp._solver.arrays import join, real
from lsq_xp._solver.statistics import transformed
from lsq_xp._status import INVALID_DATA, RANK_DEFICIENT

# The pieces of a prediction are this many times smaller than usual, to stay in the cache.
CACHED = 8
# More curves than this, in one frame and at the same points, are one product with their basis.
MANY = 64


@dataclass(frozen=True, repr=False, eq=False)
class PolynomialFit(CoefficientFit):
    """The result of `polynomial_fit`. `predict` does not use `coef`, and so keeps its digits.

    Attributes
    ----------
    coef : array, shape (..., degree + 1)
        Of increasing powers of x.
    rank, status : array, shape (...)
    stats : Stats or None
    """

    _chebyshev: Array = field(repr=False)
    _frame: Array = field(repr=False)  # with statistics, the covariance of `_chebyshev` follows

    def _covariance(self, backend: Backend, stats: Stats) -> tuple[Array, Array]:
        cov = backend.xp.reshape(self._frame[..., 3:], tuple(stats.cov.shape))
        return cov, stats.sigma[..., None, None] > 0

    def _having(self, coef: Array) -> Self:
        return replace(self, _chebyshev=coef)

    def _evaluate(self, backend: Backend, options: Options, X: Array, low: Array | None) -> Array:
        own = adopted(backend, options, (self._chebyshev, self._frame[..., :3]))
        return backend.run(_predict, (options,), (2, 2, 1, 1), X, low, *own)


@takes_dask("series")
def polynomial_fit(
    x: Any, y: Any, degree: int, *, alpha: Any = 0.0, weights: Any = None,
    nan_policy: str = "propagate", stats: bool = False, axis: int = -1,
) -> PolynomialFit:  # fmt: skip
    """Fit a polynomial to each of a batch of series.

    Parameters
    ----------
    x, y : array, shape (..., N)
        They broadcast, so one `x` can serve every series. Dates count in seconds since 1970.
    degree : int
    alpha : float or array, shape (...)
        A ridge penalty on `coef`, the constant included.
    weights, nan_policy, stats
        As in `lstsq`.
    axis : int
        The axis of samples, in each array that has more than one.

    Returns
    -------
    PolynomialFit

    Examples
    --------
    >>> import lsq_xp as lsq
    >>> fit = lsq.polynomial_fit([2020, 2021, 2022], [[1, 3, 5], [4, 3, 2]], 1)
    >>> fit.coef.round(6)
    array([[-4.039e+03,  2.000e+00],
           [ 2.024e+03, -1.000e+00]])
    >>> fit.predict(2025).round(9)
    array([11., -1.])
    """
    degree = _checks.whole_number("degree", degree, 0)
    call = Series(x, y, alpha=alpha, weights=weights, nan_policy=nan_policy, stats=stats, axis=axis)
    arrays = call.arrays()
    static = call.options, call.splits(), call.samples, degree
    fit = call.backend.run(_fit, static, (*call.core, 2), *arrays, call.real("low"))
    call.report(fit.status, x_name="x")
    return fit


def _fit(
    backend: Backend, options: Options, split: bool, samples: Samples, degree: int, *arrays: Array
) -> PolynomialFit:
    batch = Batch.of(backend, options, False, split, *arrays)
    inputs, penalised = (*batch.problem, *batch.extras), batch.problem.alpha is not None
    solve = partial(_solve, backend, options, degree)
    found = in_groups(backend, partial(solve, penalised), inputs, degree + 1)
    if not penalised:
        # The least norm is that of the powers' coefficients. And a series that covers a small part
        # of a shared x may be deficient only in a basis made for all of it.
        deficient = backend.xp.any(found[0].status == RANK_DEFICIENT, axis=(-2, -1))
        size = backend.piece // (
            batch.problem.X.shape[-2] * (degree + 1 + batch.problem.y.shape[-1])
        )
        alone = partial(one_by_one, backend, partial(solve, True))
        found = backend.mend(deficient, alone, inputs, found, size)
    solution, chebyshev, frame = found
    return PolynomialFit(
        **fields(batch, samples, solution),
        _chebyshev=batch.vectors(chebyshev),
        _frame=batch.vectors(frame),
    )


def _solve(
    backend: Backend, options: Options, degree: int, isometric: bool, inputs: tuple[Array, ...]
) -> tuple[Solution, Array, Array]:
    """The solution in powers of x, its Chebyshev coefficients, and their frame.

    An `isometric` basis has coefficients of the same norm as the powers have.
    """
    xp, problem, low = backend.xp, Problem(*inputs[:4]), inputs[4]
    frame = frame_of(backend, options, problem, low)
    scale, to_powers = _powers_of_chebyshev(backend, frame, degree)
    mixing = None
    if isometric:
        rotation, mixing = _rotated_powers(backend, frame, degree)
        usable = xp.all(xp.isfinite(mixing), axis=(-2, -1), keepdims=True)
        if problem.alpha is None:  # where the powers overflow, any least-squares answer will do
            mixing = xp.where(usable, mixing, backend.eye(degree + 1, mixing.dtype))
        scale, to_powers = xp.where(usable, 1.0, scale), xp.where(usable, rotation, to_powers)

    def embed(x: Array, low: Array | None) -> Array:
        basis = _chebyshev(backend, in_frame(frame, x, low), degree)
        return basis if mixing is None else backend.multiply(basis, mixing)

    solution = solve_embedded(backend, options, embed, problem, low)
    failed = solution.status >= INVALID_DATA
    own = xp.where(failed, 0.0, solution.coef)
    coef = scale * backend.matmul(backend.cast(to_powers, options.dtype), own)
    chebyshev = own if mixing is None else backend.matmul(backend.cast(mixing, own.dtype), own)
    overflow = ~xp.all(xp.isfinite(coef), axis=-2, keepdims=True)
    stats = solution.stats and transformed(backend, solution.stats, scale, to_powers)
    status = xp.where(overflow & ~failed, INVALID_DATA, solution.status)
    coef, chebyshev = (xp.where(failed | overflow, xp.nan, a) for a in (coef, chebyshev))
    frame = xp.broadcast_to(frame, (*coef.shape[:2], 3, 1 if stats is None else coef.shape[-1]))
    if (inner := solution.stats) is not None:
        if mixing is not None:
            inner = transformed(backend, inner, xp.ones_like(scale), mixing)
        frame = xp.concat([backend.cast(frame, inner.cov.dtype), inner.cov], axis=-2)
    return Solution(coef, None, solution.rank, status, stats=stats), chebyshev, frame


def _chebyshev(backend: Backend, t: Array, degree: int) -> Array:
    columns, twice = [backend.xp.broadcast_to(backend.full((), 1.0, t.dtype), t.shape), t], t + t
    for _ in range(degree - 1):
        columns.append(twice * columns[-1])
        columns[-1] -= columns[-3]
    return backend.xp.concat([column.mT for column in columns[: degree + 1]], axis=-2).mT


def _powers_of_chebyshev(backend: Backend, frame: Array, degree: int) -> tuple[Array, Array]:
    """A column and a matrix: `column * (matrix @ c)` turns Chebyshev coefficients into powers'."""
    xp, half = backend.xp, frame[..., 2:, :]
    offset = (frame[..., :1, :] + frame[..., 1:2, :]) / half

    def times_t(column: Array) -> Array:
        raised = xp.concat([xp.zeros_like(half), column[..., :-1, :]], axis=-2)
        return raised - offset * column

    one = xp.zeros_like(half) + backend.eye(degree + 1, half.dtype)[:, :1]
    columns = [one, times_t(one)]
    for _ in range(degree - 1):
        columns.append(2 * times_t(columns[-1]) - columns[-2])
    powers = backend.cast(backend.arange(degree + 1), half.dtype)[:, None]
    return half**-powers, xp.concat(columns[: degree + 1], axis=-1)


def _rotated_powers(backend: Backend, frame: Array, degree: int) -> tuple[Array, Array]:
    """Q, orthogonal, and the triangle L, such that `powers @ Q` is `chebyshev @ L`.

    The columns of L differ hugely in size, but are far from parallel. The solver minds only that.
    """
    xp, centre, half = backend.xp, frame[..., :1, :] + frame[..., 1:2, :], frame[..., 2:, :]
    times_t = (np.eye(degree + 1, k=1) + np.eye(degree + 1, k=-1)) / 2
    times_t[:1, 1:2] = 1
    times_t = backend.asarray(times_t.astype(f"float{xp.finfo(half.dtype).bits}"), half.dtype)
    rows = [xp.zeros_like(half) + backend.eye(degree + 1, half.dtype)[:1, :]]
    for _ in range(degree):
        rows.append(centre * rows[-1] + half * backend.multiply(rows[-1], times_t))
    # Householder's QR keeps the digits of small rows if they come last.
    powers, growing = join(backend, rows, -2), xp.abs(centre) + half > 1
    q, r = backend.qr(xp.where(growing, xp.flip(powers, axis=-2), powers))
    return xp.where(growing, xp.flip(q, axis=-2), q), r.mT


def _predict(
    backend: Backend, options: Options, x: Array, low: Array | None, coef: Array, frame: Array
) -> Array:
    xp = backend.xp

    def clenshaw(piece: tuple[Array, ...]) -> Array:
        coef, x, low, frame = piece
        t = in_frame(frame, x, low)
        twice, later, latest = t + t, 0.0, 0.0
        for k in range(coef.shape[-2] - 1, 0, -1):
            later, latest = twice * later + (coef[..., k : k + 1, :] - latest), later
        return t * later + (coef[..., :1, :] - latest)

    arrays = backend.cast(coef[..., None], options.dtype), x, low, real(backend, frame)[..., None]
    if 0 in (*x.shape, *coef.shape):
        return clenshaw(arrays)[..., 0]
    frames = real(backend, xp.reshape(frame, (-1, 3)))
    shared = backend.looks and math.prod(x.shape[:-2]) == 1 and frames.shape[0] > MANY
    if shared and backend.certainly(frames == frames[:1, :]):
        basis = _chebyshev(backend, in_frame(frames[:1, :].mT, x, low), coef.shape[-1] - 1)
        return product(backend, options.dtype, basis, arrays[0])[..., 0]
    arrays = tree_map(partial(with_axes, axes=max(x.ndim, coef.ndim + 1)), arrays)
    layout = Layout(backend.xp, arrays, separate=True)
    size = backend.piece // (CACHED * x.shape[-2])
    return layout.unfold(backend.in_pieces(clenshaw, tree_map(layout.fold, arrays), size))[..., 0]
