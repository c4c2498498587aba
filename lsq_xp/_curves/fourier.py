"""Truncated Fourier series, on any x."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from lsq_xp import _checks
from lsq_xp._backends.base import Backend
from lsq_xp._batch import Batch
from lsq_xp._curves.abscissa import Kind, in_seconds, split
from lsq_xp._curves.design import guarded, in_groups, solve_embedded
from lsq_xp._curves.result import CoefficientFit, adopted, fields
from lsq_xp._curves.series import Samples, Series
from lsq_xp._layout import with_axes
from lsq_xp._lazy import takes_dask
from lsq_xp._prediction import product
from lsq_xp._problem import Array, Options, Problem, Solution
from lsq_xp._results import STATIC
from lsq_xp._solver.arrays import join
from lsq_xp._solver.limits import epsilon

# What 2 pi exceeds its float64 by. A period of that float stands for the true one.
TAU_REST = 2.4492935982947064e-16
# Harmonics that alias differ by the rounding of x, which is far above eps many periods from zero.
ALIASED = {32: 2.0**-15, 64: 2.0**-32}


@dataclass(frozen=True, repr=False, eq=False)
class FourierFit(CoefficientFit):
    """The result of `fourier_fit`.

    Attributes
    ----------
    coef : array, shape (..., M)
        Of the constant, cos 1, sin 1, cos 2 and so on, or those of them that `terms` asks for.
    rank, status : array, shape (...)
    stats : Stats or None
    """

    _period: Array = field(repr=False)  # (..., 1, 2), in two parts
    _harmonics: int = field(metadata=STATIC, repr=False)
    _terms: str = field(metadata=STATIC, repr=False)

    def _evaluate(self, backend: Backend, options: Options, X: Array, low: Array | None) -> Array:
        own = adopted(backend, options, (self.coef, self._period))
        static = options, self._harmonics, self._terms
        return backend.run(_predict, static, (2, 2, 1, 2), X, low, *own)


@takes_dask("series")
def fourier_fit(
    x: Any, y: Any, harmonics: int, *, period: Any = 2 * math.pi, terms: str = "both",
    alpha: Any = 0.0, weights: Any = None, nan_policy: str = "propagate", stats: bool = False,
    axis: int = -1,
) -> FourierFit:  # fmt: skip
    """Fit a truncated Fourier series to each of a batch of series. x may be uneven.

    Parameters
    ----------
    x, y : array, shape (..., N)
        They broadcast. Dates count in seconds since 1970, which is where the phase is zero.
    harmonics : int
    period : float, duration, or array of shape (...)
        In the unit of x. It is a duration if, and only if, x holds dates or durations.
    terms : {"both", "sin", "cos"}
        "sin" has no constant.
    alpha, weights, nan_policy, stats, axis
        As in `polynomial_fit`.

    Returns
    -------
    FourierFit
        Harmonics that vanish or alias at the samples make it `RANK_DEFICIENT`.

    Examples
    --------
    >>> import lsq_xp as lsq
    >>> lsq.fourier_fit([0, 1, 2, 7], [5, 2, 1, 4], 1, period=4).coef.round(9)
    array([ 3.,  2., -1.])
    """
    _checks.one_of("terms", terms, "both", "sin", "cos")
    harmonics = _checks.whole_number("harmonics", harmonics, int(terms == "sin"))
    _checks.given(period=period)
    seconds, circle = in_seconds("period", period), type(period) is float and period == math.tau
    call = Series(
        x, y, alpha=alpha, weights=weights, nan_policy=nan_policy, stats=stats, axis=axis,
        parameters={"period": (seconds.values, 0)},
    )  # fmt: skip
    if call.samples.kind and seconds.kind != Kind.DURATIONS:
        raise TypeError(
            f"x holds {call.samples.kind.name.lower()}, so period must be given as a duration, "
            "such as np.timedelta64(24, 'h') or pd.Timedelta(days=365.25)"
        )
    if seconds.kind and not call.samples.kind:
        raise TypeError("period is a duration, so x must hold dates or durations too")
    call.deficient = (
        "some harmonics vanish or alias at the samples, so the answer of least norm is given; "
        "check that period is in the unit of x, or fit fewer harmonics"
    )
    backend, options = call.backend, call.options._replace(rcond=ALIASED[call.options.bits])
    parts = split(call.arguments, "period", options.bits, np.array(TAU_REST) if circle else None)
    dtype, arrays = backend.floating(options.bits), call.arrays()
    _checks.positive(backend, "period", parts[0])
    high, low = (a if a is None else backend.asarray(a, dtype) for a in parts)
    with backend.context():
        low = backend.xp.zeros_like(high) if low is None else low
        period = backend.xp.stack([high, low], axis=-1)[..., None, :]
    static = options, call.splits(), call.samples, harmonics, terms
    fit = backend.run(_fit, static, (*call.core, 2, 2), *arrays, call.real("low"), period)
    call.report(fit.status, x_name="x")
    with backend.context():
        period = with_axes(period, fit.status.ndim + 2)
    return FourierFit(**fit._asdict(), _period=period, _harmonics=harmonics, _terms=terms)


def _fit(
    backend: Backend, options: Options, split: bool, samples: Samples, harmonics: int, terms: str,
    x: Array, *arrays: Array,
) -> CoefficientFit:  # fmt: skip
    # Each period makes a design of its own.
    shape = (*np.broadcast_shapes(x.shape[:-2], arrays[-1].shape[:-2]), *x.shape[-2:])
    batch = Batch.of(backend, options, False, split, backend.xp.broadcast_to(x, shape), *arrays)

    def solve(inputs: tuple[Array, ...]) -> Solution:
        *problem, low, period = inputs
        embed = partial(_waves, backend, options.bits, harmonics, terms, period)
        return solve_embedded(backend, options, embed, Problem(*problem), low, period)

    solution = in_groups(backend, solve, (*batch.problem, *batch.extras), 2 * harmonics + 1)
    return CoefficientFit(**fields(batch, samples, solution))


def _waves(
    backend: Backend, bits: int, harmonics: int, terms: str, period: Array, x: Array,
    low: Array | None,
) -> Array:  # fmt: skip
    xp, x, whole, rest = backend.xp, x.mT, period[..., :1], period[..., 1:]
    whole = xp.where(whole > 0, whole, xp.nan)
    within = backend.remainder(x, whole)
    cycles = backend.constant((x - within) / whole)
    turns = (within + ((0.0 if low is None else low.mT) - cycles * rest)) / whole
    angles = math.tau * (turns - xp.round(turns))
    cos, sin = xp.cos(angles), xp.sin(angles)
    while (made := cos.shape[-2]) < harmonics:  # by sums of angles, as sines are slow
        c, s = (own[..., : min(made, harmonics - made), :] for own in (cos, sin))
        last_c, last_s = cos[..., -1:, :], sin[..., -1:, :]
        cos = xp.concat([cos, c * last_c - s * last_s], axis=-2)
        sin = xp.concat([sin, s * last_c + c * last_s], axis=-2)
    waves = [w[..., :harmonics, :] for w in {"both": (cos, sin), "cos": [cos], "sin": [sin]}[terms]]

    # A wave sampled at its zeros leaves only rounding, which scaling would blow up.
    orders = backend.cast(backend.arange(harmonics) + 1, x.dtype)[:, None]
    drift = 2 * math.tau * (epsilon(bits if low is None else 64) * xp.abs(cycles) + epsilon(bits))
    noise = drift * orders

    def snapped(wave: Array) -> Array:
        size = xp.abs(wave)
        if backend.certainly(size >= noise):
            return wave
        faint = (size < noise) & (size < epsilon(bits) ** 0.5)
        return wave - backend.constant(xp.where(faint, wave, 0.0))

    shape = (*angles.shape[:-2], harmonics * len(waves), x.shape[-1])
    rows = [xp.reshape(xp.stack([snapped(wave) for wave in waves], axis=-2), shape)]
    return join(backend, rows if terms == "sin" else [xp.ones_like(within), *rows], -2).mT


def _predict(
    backend: Backend, options: Options, harmonics: int, terms: str, x: Array, low: Array | None,
    coef: Array, period: Array,
) -> Array:  # fmt: skip
    embed = partial(_waves, backend, options.bits, harmonics, terms, period)

    def of_rows(x: Array, low: Array | None) -> Array:
        return product(backend, options.dtype, guarded(backend, embed, x, low), coef[..., None])

    x = with_axes(x, max(x.ndim, period.ndim))
    size = backend.block() // max(math.prod(x.shape[:-2]) * coef.shape[-1], 1)
    return backend.in_blocks(of_rows, (x, low), -2, size)[..., 0]
