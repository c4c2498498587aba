"""The first rung: solve through the Gram matrix, then refine on the residual of the data itself.

The size of the refinement's step is the evidence that the answer meets the contract, so it is
skipped only when the working precision is higher than the data's.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from lsq_xp._problem import Array, Solution
from lsq_xp._solver import precise
from lsq_xp._solver.arrays import real
from lsq_xp._solver.cholesky import Inverse, invert
from lsq_xp._solver.design import Design
from lsq_xp._solver.limits import (
    MAX_SOLVES,
    Limits,
    converged,
    epsilon,
    gram_cutoff,
    gram_limits,
    in_range,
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
    level: Array | None = None  # primal: the last weighted sum of residuals
    dual: Array | None = None  # dual: coef is A.mH @ dual
    change: Array | None = None  # dual: the step that has yet to be added to both
    step: Array | None = None  # dual: its squared size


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


def _solve_primal(design: Design, limits: Limits) -> tuple[Inverse, State, Array, Array]:
    backend, xp = design.backend, design.xp
    first = design.moments(gram=True)
    inverse = invert(design, first.gram, limits)
    # The contract of a wide problem is in the plain norm, and has no term for the residual.
    metric = 1.0 if design.larger else inverse.diagonal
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
        moved, size = (backend.total(backend.square(a) * metric) for a in (change, coef))
        misfit = 0.0 if design.larger else moments.misfit
        done = converged(moved, size, misfit, inverse.condition, design.order, limits)
        return State(coef, state.active & ~done, level)

    start = State(inverse.apply(first.gradient), safe, first.level)
    if _spare_digits(design, inverse, limits):
        return inverse, start._replace(active=xp.zeros_like(safe)), safe, first.magnitude
    return inverse, _refine(design, step, start), safe, first.magnitude


def _solve_dual(design: Design, limits: Limits) -> tuple[Inverse, State, Array, Array]:
    backend, xp = design.backend, design.xp
    inverse = invert(design, design.gram(), limits)
    b = design.targets()
    magnitude = backend.total(xp.abs(b))

    def solve(residual: Array) -> tuple[Array, Array]:
        """The dual step, and the squared norm of what it adds to the coefficients."""
        change = inverse.apply(residual)
        return change, xp.abs(real(backend, backend.total(xp.conj(residual) * change)))

    change, size = solve(b)
    safe = inverse.safe & _in_range_or_zero(magnitude**2, magnitude, limits)
    if design.larger:  # a tall problem is solved once its dual residual is lost in the targets
        size = backend.squares(b) / design.alpha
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
    step_size = state.step * xp.sqrt(inverse.condition) if design.larger else state.step
    negligible = step_size <= size * (NEGLIGIBLE * epsilon(design.options.bits)) ** 2
    if not backend.certainly(negligible | ~safe):
        last = xp.where(negligible, 0.0, state.change)
        state = state._replace(coef=design.advance(state.coef, last, predict=False)[0])
    return inverse, state, safe, magnitude


def _in_range_or_zero(size: Array, magnitude: Array, limits: Limits) -> Array:
    return in_range(size, limits) | (magnitude == 0)


def solve_gram(design: Design) -> Solution:
    """Solve every problem, and mark as doubtful those that need the next rung."""
    xp, options = design.xp, design.options
    cutoff = gram_cutoff(options)
    limits = gram_limits(design.bits, options.bits, cutoff, inverse=options.stats)
    solve = _solve_primal if design.primal else _solve_dual
    inverse, state, safe, magnitude = solve(design, limits)

    intercept = None
    if options.intercept:
        intercept = design.intercept(state.coef)
        if state.level is not None:
            intercept = intercept + state.level / design.weight_root / design.weight_root
    # Finite real data can overflow to infinity here, but cannot give NaN. Knowing that saves the
    # problems with gaps a trip through QR.
    invalid = xp.isnan(magnitude)
    if design.primal and not design.backend.is_complex(design.dtype):
        invalid = invalid | xp.any(xp.isnan(inverse.diagonal), axis=-2, keepdims=True)
    sound = design.sound(inverse.diagonal)
    invalid, doubtful = invalid & sound, ~(safe & sound) | state.active
    return conclude(
        design, state.coef, intercept, inverse.factor, invalid=invalid, doubtful=doubtful
    )
