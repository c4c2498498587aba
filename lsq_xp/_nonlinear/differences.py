"""Jacobians by differences, within the bounds, with steps fitted to each parameter's own scale."""

from typing import NamedTuple

from lsq_xp._nonlinear.curve import Curve
from lsq_xp._problem import Array
from lsq_xp._solver.arrays import nonzero
from lsq_xp._solver.limits import epsilon

# A step changes by at most this factor at once, and is tried again at most so many times.
LEAP, TRIES = 1e4, 8
# Perturbed copies of this many values in all are evaluated in one call to the model.
TOGETHER = 2**13


class Jacobian(NamedTuple):
    columns: Array  # (P, B, N), weighted
    norms: Array  # (P, B, 1)
    probe: Array  # (P, B, 1) the scale of each parameter, from which the next steps are taken
    sound: Array  # (1, B, 1) whether the columns have the accuracy expected


def accuracy(eps: float) -> float:
    """The relative error within which a central difference counts as sound."""
    return min(256 * eps ** (2 / 3), 4e-4)


def _slopes(curve: Curve, params: Array, values: Array, moved: Array) -> Array:
    """The quotients as each parameter in turn takes its `moved` value."""
    backend, xp, count = curve.backend, curve.xp, params.shape[0]
    alone = backend.eye(count, xp.bool)[..., None, None]
    copies, inverse = (
        xp.where(alone, moved[:, None, ...], params[:, None, ...]),
        1 / nonzero(backend, moved - params),
    )
    if count * values.shape[0] * values.shape[1] <= TOGETHER:
        return curve.weighted((curve.values(copies) - values) * inverse)
    columns = [(curve.values(copies[:, j, ...]) - values) * inverse[j, ...] for j in range(count)]
    return curve.weighted(xp.stack(columns))


def _toward_room(curve: Curve, params: Array, step: Array) -> tuple[Array, Array]:
    """Two points within the bounds: on either side if there is room, else both on one."""
    if curve.lower is None:
        return params + step, params - step
    xp, above, below = curve.xp, curve.upper - params, params - curve.lower
    both = (above >= step) & (below >= step)
    one = xp.where(above >= below, xp.minimum(step, above / 2), -xp.minimum(step, below / 2))
    points = xp.where(both, step, one), xp.where(both, -step, 2 * one)
    return curve.clipped(params + points[0]), curve.clipped(params + points[1])


def forward(curve: Curve, params: Array, values: Array, probe: Array) -> Jacobian:
    """Half the digits, at half the cost. That is enough until the minimum is near."""
    xp, root = curve.xp, curve.model.eps**0.5
    scale = xp.maximum(xp.abs(params), probe)
    columns = _slopes(curve, params, values, _toward_room(curve, params, root * scale)[0])
    norms = curve.norm(columns)
    # A step must move the values by well over their rounding, and well under their size.
    share = scale * norms / (curve.size + curve.norm(curve.weighted(values)))
    sound = xp.all(
        (share > 1e3 * root) & (share * root < 1e-4) | (share > 0.1) & (share < 10),
        axis=0,
        keepdims=True,
    )
    return Jacobian(columns, norms, xp.minimum(scale, curve.size / norms), sound)


def central(curve: Curve, params: Array, values: Array, probe: Array) -> Jacobian:
    """The bend between the two sides shows a step that is too long, as noise does a short one."""
    backend, xp, eps = curve.backend, curve.xp, curve.model.eps
    size, unit = curve.norm(curve.weighted(values)), eps ** (1 / 3)
    least = 16 * eps * xp.abs(params)
    most = xp.where(params == 0, 1e30, (xp.abs(params) + 1) / 8)

    def attempt(state: tuple[Jacobian | None, Array]) -> tuple[Jacobian, Array]:
        step = state[1]
        first, second = _toward_room(curve, params, step)
        one, other = (_slopes(curve, params, values, point) for point in (first, second))
        bend, gap = one - other, nonzero(backend, first - second)
        columns = one - bend * ((first - params) / gap)
        norms, bent = curve.norm(columns), curve.norm(bend)
        finite = xp.isfinite(norms + bent)
        slope, taken = (
            nonzero(backend, xp.maximum(norms, bent)),
            nonzero(backend, xp.abs(first - params)),
        )
        rounding = (
            eps * (size + xp.sum(xp.where(finite, norms * xp.abs(params), 0.0), axis=0)) / taken
        )
        flat = (norms + bent == 0) | (rounding > slope / 4)
        noise, curved = rounding / slope, (xp.maximum(bent, 4 * rounding) - 4 * rounding) / slope
        factor = xp.minimum(
            noise / unit**2,
            (noise / nonzero(backend, curved**2)) ** (1 / 3)
            + xp.where(curved == 0, xp.inf, xp.zeros_like(noise)),
        )
        factor = xp.where(flat | (factor > LEAP), LEAP, factor)
        factor = xp.where(finite & (factor > 1 / LEAP), factor, 1 / LEAP)
        better = xp.maximum(xp.minimum(step * factor, most), least)
        settled = finite & (
            (noise + curved**2 < accuracy(eps)) & ~flat | (better < 4 * step) & (4 * better > step)
        )
        settled = settled | (finite & (taken < step) & (better > step))  # the bounds leave no room
        if not backend.certainly(~flat):
            columns, norms = (
                xp.where(flat & finite, 0.0, columns),
                xp.where(flat & finite, 0.0, norms),
            )
        sound = xp.all(settled, axis=0, keepdims=True)
        return Jacobian(columns, norms, better / unit, sound), xp.where(settled, step, better)

    def again(state: tuple[Jacobian, Array]) -> Array:
        return xp.any(~state[0].sound & xp.isfinite(size))

    start = attempt((None, xp.maximum(xp.minimum(unit * probe, most), least)))
    return backend.repeat(attempt, start, again, TRIES)[0]


def model_eps(curve: Curve) -> float:
    """That of float32 if the model rounds to it on the way: a tiny step then changes nothing."""
    xp, start = curve.xp, curve.start
    scale = xp.where(start == 0, 1.0, xp.abs(start))
    params = _toward_room(curve, start, scale * 7e-4)[0]
    values = curve.values(params)
    fine, coarse = (
        curve.norm(
            _slopes(curve, params, values, _toward_room(curve, params, step * xp.abs(params))[0])
        )
        for step in (2.0**-36, 2.0**-12)
    )
    felt = coarse * xp.abs(params) > 2.0**-10 * curve.norm(curve.weighted(values))
    return epsilon(32 if xp.any(felt & (fine == 0)) else 64)
