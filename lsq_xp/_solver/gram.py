"""The first rung: solve through the Gram matrix, then refine on the residual of the data itself.

The size of the refinement's step is the evidence that the answer meets the contract, so it is
skipped only when the working precision is higher than the data's.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from lsq_xp._problem import Array, Solution
from lsq_xp._solver import precise
from lsq_xp._solver.arrays import real, square
from lsq_xp._solver.cholesky import Inverse, invert, invert_by_larger
from lsq_xp._solver.design import Design
from lsq_xp._solver.limits import (
    MAX_SOLVES,
    Limits,
    converged,
    epsilon,
    gram_limits,
    in_range,
    rank_cutoff,
)
from lsq_xp._solver.outcome import conclude

# A further pass is over the whole batch, and QR costs some eight passes. When fewer than one
# problem in eight is still moving, those few go to the next rung.
WORTH_A_PASS = 1 / 8
# A last dual step under this many eps is within the contract, and saves its pass over the data.
NEGLIGIBLE = 10


class State(NamedTuple):
    coef: Array
    active: Array  # not yet converged
    level: Array | None = None  # tall: the last weighted sum of residuals
    dual: Array | None = None  # wide: coef is A.mH @ dual
    change: Array | None = None  # wide: the step that has yet to be added to both
    step: Array | None = None  # wide: its squared size


def _refine(design: Design, step: Callable[[State], State], state: State) -> State:
    xp = design.xp

    def again(state: State) -> Array:
        moving = design.backend.cast(xp.any(state.active, axis=-1), design.real_dtype)
        return xp.mean(moving) > WORTH_A_PASS

    if math.prod(design.batch) > design.backend.most_refined:
        return step(state)
    return design.backend.refine(step, state, again, MAX_SOLVES - 1)


def _spare_digits(design: Design, inverse: Inverse, limits: Limits) -> bool:
    """Whether the first solve is enough, as it is for float32 data worked in float64."""
    first = converged(1.0, 1.0, 0.0, inverse.condition, design.order, limits)
    return design.bits > design.options.bits and design.backend.certainly(first | ~inverse.safe)


def _sum(design: Design, a: Array) -> Array:
    return design.backend.total(a)


def _solve_tall(
    design: Design, limits: Limits, direct: bool
) -> tuple[Inverse, State, Array, Array]:
    backend, xp = design.backend, design.xp
    first = design.moments(gram=direct)
    inverse = invert(design, first.gram, limits) if direct else invert_by_larger(design, limits)
    safe = inverse.safe & _in_range_or_zero(first.magnitude**2, first.magnitude, limits)

    def step(state: State) -> State:
        moments = design.moments(state.coef)
        gradient = (
            precise.gradient(design, state.coef) if precise.affordable(design) else moments.gradient
        )
        if design.alpha is not None:
            gradient = gradient - design.alpha * state.coef
        change = inverse.apply(gradient)
        coef = xp.where(state.active, state.coef + change, state.coef)
        level = None if state.level is None else xp.where(state.active, moments.level, state.level)
        moved, size = (_sum(design, square(backend, a) * inverse.diagonal) for a in (change, coef))
        misfit = moments.misfit if direct else 0.0
        done = converged(moved, size, misfit, inverse.condition, design.order, limits)
        return State(coef, state.active & ~done, level)

    start = State(inverse.apply(first.gradient), safe, first.level)
    if _spare_digits(design, inverse, limits):
        return inverse, start._replace(active=xp.zeros_like(safe)), safe, first.magnitude
    return inverse, _refine(design, step, start), safe, first.magnitude


def _solve_wide(
    design: Design, limits: Limits, direct: bool
) -> tuple[Inverse, State, Array, Array]:
    backend, xp = design.backend, design.xp
    inverse = invert(design, design.gram(), limits) if direct else invert_by_larger(design, limits)
    b = design.targets()
    magnitude = _sum(design, xp.abs(b))

    def solve(residual: Array) -> tuple[Array, Array]:
        """The dual step, and the squared norm of what it adds to the coefficients."""
        change = inverse.apply(residual)
        return change, xp.abs(real(backend, _sum(design, xp.conj(residual) * change)))

    change, size = solve(b)
    safe = inverse.safe & _in_range_or_zero(magnitude**2, magnitude, limits)
    safe = safe & _in_range_or_zero(size, magnitude, limits)

    def step(state: State) -> State:
        taken = xp.where(state.active, state.change, 0.0)
        coef, fitted = design.advance(state.coef, taken, predict=True)
        dual = taken if state.dual is None else state.dual + taken
        residual = b - fitted if design.alpha is None else b - fitted - design.alpha * dual
        change, moved = solve(residual)
        done = converged(moved, size, 0.0, inverse.condition, design.order, limits)
        return State(coef, state.active & ~done, None, dual, change, moved)

    if _spare_digits(design, inverse, limits):
        coef = design.advance(None, change, predict=False)[0]
        return inverse, State(coef, xp.zeros_like(safe)), safe, magnitude
    state = _refine(design, step, State(None, safe, change=change))
    negligible = state.step <= size * (NEGLIGIBLE * epsilon(design.options.bits)) ** 2
    if not backend.certainly(negligible | ~safe):
        last = xp.where(negligible, 0.0, state.change)
        state = state._replace(coef=design.advance(state.coef, last, predict=False)[0])
    return inverse, state, safe, magnitude


def _in_range_or_zero(size: Array, magnitude: Array, limits: Limits) -> Array:
    return in_range(size, limits) | (magnitude == 0)


def solve_gram(design: Design) -> Solution:
    """Solve every problem, and mark as doubtful those that need the next rung."""
    xp, options = design.xp, design.options
    cutoff = rank_cutoff(options.bits, options.rcond)
    limits = gram_limits(design.bits, options.bits, cutoff, inverse=options.stats)
    direct = design.tall == (options.method == "primal")
    inverse, state, safe, magnitude = (_solve_tall if design.tall else _solve_wide)(
        design, limits, direct
    )

    intercept = None
    if options.intercept:
        intercept = design.intercept(state.coef)
        if state.level is not None:
            intercept = intercept + state.level / design.weight_root / design.weight_root
    # Finite real data can overflow to infinity here, but cannot give NaN. Knowing that saves the
    # problems with gaps a trip through QR.
    invalid = xp.isnan(magnitude)
    if design.tall and not design.backend.is_complex(design.dtype):
        invalid = invalid | xp.any(xp.isnan(inverse.diagonal), axis=-2, keepdims=True)
    doubtful = ~safe | state.active
    return conclude(
        design, state.coef, intercept, inverse.factor, invalid=invalid, doubtful=doubtful
    )
