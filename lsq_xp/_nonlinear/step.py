"""One step of Levenberg-Marquardt, with a damping, a test and a status for each problem.

Only a step without damping can end an iteration as converged, since only that measures how far the
minimum is.
"""

from functools import partial
from typing import NamedTuple

from lsq_xp._nonlinear import differences
from lsq_xp._nonlinear.curve import Curve, Model, inward, outward
from lsq_xp._nonlinear.differences import Jacobian
from lsq_xp._problem import Array, Options, Problem, Solution, tree_map
from lsq_xp._solver import ladder
from lsq_xp._solver.arrays import at_most, nonzero
from lsq_xp._solver.limits import RANK_CUTOFF
from lsq_xp._status import DOUBTFUL, INVALID_DATA, NOT_CONVERGED, OK, RANK_DEFICIENT

RUNNING = DOUBTFUL
# The first damping, for columns of norm one, and the most that one good step takes off it.
FIRST_DAMPING, RELIEF = 1e-3, 0.1
# Under this, a step that went as predicted is followed by one with no damping.
LIGHT_DAMPING = 2e-4
# The rounding in the model's values, in eps of their terms.
ROUNDING = 4
# Steps in a row that lower the cost by no more than rounding, after which a problem has stalled.
PATIENCE = 40
# The steps that a fit usually takes. One that takes more converges too unevenly for its last rate
# to be trusted.
USUAL_STEPS = 8


class Settings(NamedTuple):
    max_steps: int
    tol: float
    near: bool = False  # the start is known to be near a minimum


class State(NamedTuple):
    params: Array
    scale: Array  # of each column, for the damping: the largest norm that it has had
    first: Array  # the norm that it began with
    probe: Array
    damping: Array
    growth: Array  # of the damping, at the next rejection
    moved: Array  # the relative size of the last step
    bare: Array  # the next step has no damping
    wary: Array  # one such step has failed
    idle: Array
    steps: Array
    status: Array


def jacobian(
    curve: Curve, params: Array, values: Array, probe: Array, *, rough: bool = False
) -> Jacobian:
    if curve.model.slopes is None:
        return (differences.forward if rough else differences.central)(curve, params, values, probe)
    columns = curve.weighted(curve.model.slopes(curve.x, params, values))
    backend, xp, norms = curve.backend, curve.xp, curve.norm(columns)

    def mended() -> Array:  # as for 0 ** p, where the chain rule meets zero times infinity
        rough = differences.forward(curve, params, values, probe).columns
        return xp.where(xp.isfinite(columns), columns, backend.constant(rough))

    broken = ~xp.isfinite(norms) & xp.isfinite(curve.size)
    whole = backend.when(broken, mended, columns)
    norms = backend.when(broken, partial(curve.norm, whole), norms)
    return Jacobian(whole, norms, probe, curve.size == curve.size)


def linear_options(options: Options, model: Model) -> Options:
    """Columns count as dependent when they differ by no more than their own error."""
    exact = model.slopes is not None
    rcond = 4 * RANK_CUTOFF * model.eps if exact else differences.accuracy(model.eps)
    return options._replace(rcond=rcond, omit=False, method="primal")


def _solve(
    curve: Curve, columns: Array, residual: Array, fixed: Array | None, damping: Array
) -> Solution:
    backend, xp, count = curve.backend, curve.xp, columns.shape[0]
    if fixed is not None or residual.shape[-1] < count:  # a row of its own holds a parameter still
        held = (
            xp.zeros_like(columns[..., :1]) if fixed is None else backend.cast(fixed, columns.dtype)
        )
        rows = held * backend.eye(count, columns.dtype)[:, None, :]
        columns = xp.concat([columns, rows], axis=-1)
        residual = xp.concat([residual, xp.zeros_like(rows[0, ...])], axis=-1)
    problem = Problem(
        outward(backend, columns).mT, residual[:, None, :, None], None, outward(backend, damping)
    )
    options = linear_options(curve.options, curve.model)._replace(
        stats=False, route=curve.options.route
    )
    return backend.shortcut(options, problem, rough=True) or ladder.solve(backend, options, problem)


class Proposal(NamedTuple):
    """A step from the linear model. Costs are squared, and relative to the present one."""

    slopes: Jacobian
    scale: Array
    fixed: Array | None  # parameters that press on a bound
    change: Array
    linear: Array  # the status of its solve
    cost: Array  # the norm of the residual
    promised: Array  # the fall in cost that the linear model predicts
    moved: Array  # how far it goes, beside each parameter and beside what the data can tell of it
    noise: Array  # the rounding in a change of cost
    perfect: Array  # the residual is only rounding
    pushed: Array  # it has a push added
    trial: Array  # where it ends, within the bounds
    expected: Array  # the fall that is predicted there


def _pushed(curve: Curve, params: Array, distance: Array, tol: float) -> Array:
    """A symmetric start can sit on a saddle, which a small, irregular push leaves."""
    backend, xp = curve.backend, curve.xp
    signs = xp.cos(backend.cast(backend.arange(params.shape[0]), params.dtype) ** 2)[:, None, None]
    return tol**0.5 * signs * xp.minimum(distance, xp.where(params == 0, xp.inf, xp.abs(params)))


def _propose(
    curve: Curve, settings: Settings, rough: bool, state: State, values: Array
) -> Proposal:
    backend, xp, params, running = curve.backend, curve.xp, state.params, state.status == RUNNING
    found = tree_map(backend.constant, jacobian(curve, params, values, state.probe, rough=rough))
    residual, norms = curve.residual(values), found.norms
    cost, scale = (
        curve.norm(residual),
        xp.maximum(state.scale, xp.where(norms < xp.inf, norms, 0.0)),
    )
    unit, per_cost = 1 / nonzero(backend, scale), 1 / nonzero(backend, cost)
    columns, fixed = found.columns * unit, None
    downhill = backend.row_products(columns, residual)
    if curve.lower is not None:
        fixed = (params <= curve.lower) & ~(downhill > 0)
        fixed = fixed | (params >= curve.upper) & ~(downhill < 0)
        columns, norms, downhill = (xp.where(fixed, 0.0, a) for a in (columns, norms, downhill))

    damping = xp.where(running, xp.where(state.bare, 0.0, state.damping), 1.0)
    solution = _solve(curve, columns, residual, fixed, damping)
    scaled, linear = inward(backend, solution.coef), inward(backend, solution.status)
    relative, change = scaled * per_cost, scaled * unit
    promised = xp.sum(relative * (downhill * per_cost + damping * relative), axis=0, keepdims=True)

    effects = norms * xp.abs(params)
    floor = (ROUNDING * curve.model.eps) * (curve.size + xp.sum(effects, axis=0, keepdims=True))
    reach = effects + (cost + floor / settings.tol)
    moved = xp.max(norms * xp.abs(change) / nonzero(backend, reach), axis=0, keepdims=True)
    noise, perfect = floor * per_cost, cost <= 4 * floor
    pushed = (state.steps == 0) & ~perfect & (not settings.near)
    if not settings.near:
        push = _pushed(curve, params, cost * unit, settings.tol)
        change = xp.where(pushed & (norms > 0), change + push, change)

    wanted = xp.where(running & xp.isfinite(change), params + change, params)
    trial, expected = curve.approached(params, wanted), promised
    if fixed is not None:
        left = curve.norm(residual - xp.sum(columns * ((trial - params) * scale), axis=0))
        expected = 1 - (left * per_cost) ** 2
    return Proposal(
        found, scale, fixed, change, linear, cost, promised, moved, noise * (2 + noise), perfect,
        pushed, trial, expected,
    )  # fmt: skip


def _distance_left(curve: Curve, state: State, moved: Array) -> tuple[Array, Array]:
    """The ratio of this step to the last, and the way still to go if that ratio holds."""
    backend, xp = curve.backend, curve.xp
    rate = moved / nonzero(backend, state.moved)
    left = moved * xp.where(rate < 0.1, 0.1, at_most(backend, rate / xp.abs(1 - rate), 10.0))
    return rate, xp.where(state.steps > USUAL_STEPS, xp.maximum(left, 2 * moved), left)


def _adapted(curve: Curve, state: State, accepted: Array, ratio: Array, ending: Array) -> State:
    """The damping, after a step that gained `ratio` of what was expected."""
    xp, least = curve.xp, curve.model.eps**2
    shrink = 1 - (2 * ratio - 1) ** 3
    factor = xp.where(accepted, xp.where(shrink > RELIEF, shrink, RELIEF), state.growth)
    damping = xp.where(state.bare, state.damping, state.damping * factor)
    good = accepted & (ratio > 0.25)
    wary = state.wary | state.bare & ~good
    bold = ~wary & (ratio > 0.75) & accepted & (damping < LIGHT_DAMPING)
    return state._replace(
        damping=xp.where(damping < least, least, damping),
        growth=xp.where(accepted | state.bare, 2.0, 2 * state.growth),
        bare=xp.where(state.bare, good, ending | bold),
        wary=wary,
    )


def advance(
    curve: Curve, settings: Settings, rough: bool, carried: tuple[State, Array]
) -> tuple[State, Array]:
    """Try one step. The model's values at the parameters are carried beside the state."""
    backend, xp, (state, values), tol = curve.backend, curve.xp, carried, settings.tol
    step, running = _propose(curve, settings, rough, state, values), state.status == RUNNING
    sound, noise = step.slopes.sound, step.noise

    tried = backend.constant(curve.values(step.trial))
    gain = 1 - (curve.norm(curve.residual(tried)) * (1 / nonzero(backend, step.cost))) ** 2
    gain = xp.where(step.cost == 0, 0.0, gain)
    allowance = xp.where(step.pushed, noise + 4 * state.params.shape[0] ** 2 * tol, noise)
    harmless = (step.promised <= allowance) & (gain >= -allowance)
    useful = (gain > 1e-4 * step.expected) & (gain > 0)
    accepted = (useful | harmless) & running & (sound | (not rough))
    ratio = xp.where(harmless, 1.0, gain / nonzero(backend, step.expected))

    rate, left = _distance_left(curve, state, step.moved)
    quiet, small = (step.promised <= noise) & ~step.pushed, step.promised <= tol + noise
    at_floor = (rate > 0.9) & (state.idle > 1) & (quiet | ~accepted) & (step.moved <= tol**0.5)
    close = small & ((left <= tol) | at_floor) & ~step.pushed
    steps = state.steps + backend.cast(running, state.steps.dtype)
    idle = xp.where(accepted & (gain > noise), 0, state.idle + 1)
    stalled = (steps >= settings.max_steps) | (idle > PATIENCE) | (step.linear >= INVALID_DATA)
    first = xp.where(state.first == 0, step.slopes.norms, state.first)
    if rough:  # the accurate steps take over at the first doubt
        leaves = small & (left <= 10 * tol) | quiet | ~sound | (idle > 3) | stalled
        status = xp.where(leaves | (steps + 1 >= settings.max_steps), OK, state.status)
    else:
        converged = close & state.bare & sound & (step.linear < INVALID_DATA)
        verdict = partial(_verdict, curve, state.params, first, step)
        status = backend.when(converged, verdict, xp.where(stalled, NOT_CONVERGED, state.status))

    new = _adapted(curve, state, accepted, ratio, quiet | close)._replace(
        params=xp.where(accepted, step.trial, state.params), scale=step.scale, first=first,
        probe=step.slopes.probe, moved=xp.where(accepted | state.bare, step.moved, state.moved),
        idle=idle, steps=steps, status=status,
    )  # fmt: skip
    if not backend.certainly(running):
        new = tree_map(partial(xp.where, running), new, state)
    return new, tried if backend.certainly(accepted) else xp.where(accepted[0, ...], tried, values)


def _verdict(curve: Curve, params: Array, first: Array, step: Proposal) -> Array:
    """The status where the steps have ended. They also end where a parameter has no effect left."""
    xp, root, norms = curve.xp, curve.model.eps**0.5, step.slopes.norms
    size, began = xp.abs(params), xp.abs(curve.start)
    larger = xp.maximum(size, began)
    # Its whole effect is lost in rounding, or nearly so while it still moves.
    moving = xp.abs(step.change) > 1e-3 * larger
    effect = norms * larger * xp.where(moving, root**0.5, xp.ones_like(size))
    faint = effect <= ROUNDING * curve.model.eps * curve.size
    faint = faint & ((began > 0) | (norms <= root * step.scale))
    faint = faint if step.fixed is None else faint & ~step.fixed
    away = faint & (~step.perfect | (size > 1.01 * began) & (began > 0))
    away = away | (step.linear == RANK_DEFICIENT) & (root * norms > first)
    status = xp.where(xp.any(faint, axis=0, keepdims=True), RANK_DEFICIENT, step.linear)
    return xp.where(xp.any(away, axis=0, keepdims=True), NOT_CONVERGED, status)
