"""The curve behind the exponential and power laws, and where its fit starts.

Both are an exponential in t, which is x or its logarithm brought to [-1, 1]. With u measured from
the end at which it is largest, the curve is `b * exp(k * u)`, or with an offset
`a + b * expm1(k * u) / k`, which stays smooth where it becomes a line.
"""

import operator
from functools import partial
from typing import NamedTuple

import numpy as np

from lsq_xp._backends.base import Backend
from lsq_xp._batch import one_by_one
from lsq_xp._curves.frame import extent
from lsq_xp._nonlinear.curve import Variables, unstacked
from lsq_xp._problem import Array, Options, Problem, tree_map
from lsq_xp._solver import ladder
from lsq_xp._solver.arrays import nonzero
from lsq_xp._solver.design import Design
from lsq_xp._solver.limits import SUM_NOISE, epsilon

# The start is the best of these rates, sinh(SPACING * i) for odd halves i out to RATES / 2. They
# are even near zero, and double beyond, up to 200.
RATES, SPACING = 20, 0.63
# An offset this many times the rest of a curve has taken too many of its digits.
SWAMPED = 64
# Below this rate `exp - 1` cancels, and the slower `expm1` is needed.
GENTLE = 0.25
# A long series is tried in blocks this many times smaller than usual, to stay in the cache.
CACHED = 8


class Law(NamedTuple):
    power: bool
    offset: bool


def from_origin(backend: Backend, law: Law, origin: Array, x: Array, low: Array | None) -> Array:
    """`x - origin`, or `log(x / origin)`: minus infinity at zero, and plus infinity below."""
    xp, moved = backend.xp, x - origin if low is None else (x - origin) + low
    if not law.power:
        return moved
    inside = x > 0
    near = inside & (2 * xp.abs(moved) < origin)
    logs = xp.where(
        near,
        xp.log1p(xp.where(near, moved, 0.0) / origin),
        xp.log(xp.where(inside, x, 1.0) / origin),
    )
    return xp.where(inside, logs, xp.where(x == 0, -xp.inf, xp.abs(backend.constant(x)) * xp.inf))


def _shape(backend: Backend, law: Law, x: Variables, k: Array) -> Array:
    """The curve for b = 1 and a = 0. For a power, the second variable marks where x is zero."""
    xp = backend.xp
    rise = xp.exp(k * x[0])
    if law.offset:
        rise = backend.when(xp.abs(k) < GENTLE, lambda: xp.expm1(k * x[0]), rise - 1)
    if law.power and not backend.certainly(x[1] == 0):
        rise = xp.where(
            x[1] == 0, rise, xp.where(k > 0, -float(law.offset), xp.full_like(k, xp.nan))
        )
    return rise * (1 / k) if law.offset else rise


def curve_values(backend: Backend, law: Law, x: Variables, params: Array) -> Array:
    b, k, *a = unstacked(params)
    values = b * _shape(backend, law, x, k)
    return values + a[0] if a else values


def curve_slopes(backend: Backend, law: Law, x: Variables, params: Array, values: Array) -> Array:
    xp, (b, k, *a) = backend.xp, unstacked(params)
    # The values give the shape back without another exponential, unless the offset swamps it.
    swamped = xp.abs(b) * SWAMPED <= (xp.abs(a[0] * k) + xp.abs(a[0]) if a else 0.0)
    shape = (values - a[0] if a else values) * (1 / nonzero(backend, b))
    shape = backend.when(swamped, partial(_shape, backend, law, x, k), shape)
    if not law.offset:
        return xp.stack([shape, b * x[0] * shape])
    return xp.stack([shape, (x[0] * (k * shape + 1) - shape) * (b / k), xp.ones_like(shape)])


def variables(backend: Backend, law: Law, u: Array) -> Variables:
    if not law.power:
        return (u,)
    zero = u == -backend.xp.inf
    return backend.xp.where(zero, 0.0, u), backend.cast(zero, u.dtype)


def _rate(backend: Backend, options: Options, law: Law, problem: Problem) -> Array:
    """The rate whose linear fit is the best, of many."""
    xp, dtype, design = backend.xp, options.dtype, Design(backend, options, problem, options.bits)
    grid = SPACING * (np.arange(RATES) - (RATES - 1) / 2)
    rates = backend.to_device(np.sinh(grid), dtype)
    weights = design.roots * design.roots
    y = design.present(problem.y)
    y = y - design.means[1] if law.offset else y

    def sums(t: Array, y: Array, weights: Array) -> tuple[Array, ...]:
        inside = xp.where(xp.abs(t) <= 2, t, 0.0).mT  # only absent rows lie outside
        curves, finite = xp.exp(rates[:, None] * (inside - xp.sign(rates[:, None]))), xp.isfinite(t)
        curves = curves if backend.certainly(finite) else xp.where(finite.mT, curves, 0.0)
        pairs = (curves, y), (curves * curves, weights), (curves, weights)
        return tuple(backend.matmul(*pair) for pair in pairs)

    along, size, level = backend.reduce_blocks(
        sums,
        partial(tree_map, operator.add),
        (problem.X, y if design.weights is None else weights * y, weights),
        backend.piece // (CACHED * RATES),
    )
    spread = size - (level / design.weight_root) ** 2 if law.offset else size
    fair = (spread > SUM_NOISE * epsilon(options.bits) * size) & (
        size > float(xp.finfo(dtype).smallest_normal) ** 0.5
    )
    if law.power:
        zero = xp.any((-xp.inf == problem.X) & (design.roots > 0), axis=-2, keepdims=True)
        fair = fair & ~(zero & (rates[:, None] < 0))
    score = xp.where(fair, xp.abs(along) / xp.sqrt(xp.where(fair, spread, 1.0)), -1.0)

    best = xp.argmax(score, axis=-2, keepdims=True)
    inner = xp.where(best < 1, 1, xp.where(best > RATES - 2, RATES - 2, best))
    before, at, after = (xp.take_along_axis(score, inner + i, axis=-2) for i in (-1, 0, 1))
    peaked = (inner == best) & (before >= 0) & (after >= 0) & (before + after < 2 * at)
    shift = xp.where(
        peaked, (after - before) / nonzero(backend, 2 * (2 * at - before - after)), 0.0
    )
    k = xp.sinh(SPACING * (backend.cast(best, dtype) + shift - (RATES - 1) / 2))
    return xp.where(xp.abs(k) < 0.01, 0.01, k)


def guess(backend: Backend, options: Options, law: Law, problem: Problem) -> tuple[Array, Array]:
    """The start, and its end of t."""
    xp, design = backend.xp, Design(backend, options, problem, options.bits)
    k = _rate(backend, options, law, problem)

    middle, half = (
        extent(backend, problem.X, design.usable) if design.usable is not None else (0.0, 1.0)
    )
    end = middle + xp.sign(k) * half
    x = variables(backend, law, problem.X - end)
    columns = [_shape(backend, law, x, k)]
    columns += [xp.ones_like(columns[0])] * law.offset
    X = xp.concat([column.mT for column in columns], axis=-2).mT
    linear = options._replace(stats=False, omit=False)
    inputs = Problem(X, design.present(problem.y), design.weights)
    coef = one_by_one(backend, partial(ladder.solve, backend, linear), inputs).coef
    return xp.concat([coef[..., :1, :], k, coef[..., 1:, :]], axis=-2), end
