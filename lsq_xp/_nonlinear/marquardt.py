"""Levenberg-Marquardt, with a damping, a test of convergence and a status for each problem.

Only a step without damping can end an iteration as converged, since only that measures how far the
minimum is. The batch advances in rounds, each of which gathers the problems still running.
"""

import math
from functools import partial
from typing import NamedTuple

from lsq_xp._backends.base import Backend
from lsq_xp._cost.choice import estimate
from lsq_xp._cost.sizes import Sizes
from lsq_xp._nonlinear import differences
from lsq_xp._nonlinear.curve import Curve, Data, Model, inward, outward
from lsq_xp._nonlinear.differences import Jacobian
from lsq_xp._problem import Array, Options, Problem, Solution, tree_map
from lsq_xp._solver import ladder
from lsq_xp._solver.arrays import at_most, nonzero
from lsq_xp._solver.limits import RANK_CUTOFF
from lsq_xp._status import DOUBTFUL, INVALID_DATA, NO_DATA, NOT_CONVERGED, OK, RANK_DEFICIENT

RUNNING = DOUBTFUL
# The first damping, for columns of norm one, and the most that one good step takes off it.
FIRST_DAMPING, RELIEF = 1e-3, 0.1
# Under this, a step that went as predicted is followed by one with no damping.
LIGHT_DAMPING = 2e-4
# The rounding in the model's values, in eps of their terms.
ROUNDING = 4
# Steps in a row that lower the cost by no more than rounding, after which a problem has stalled.
PATIENCE = 40
# A round ends for a piece when no more than one in this many of its problems is still running.
THINNED = 4
# Values in a piece: for a compiler, which pays for empty places too, for eager code on a CPU,
# and for that with automatic derivatives, whose operations each cost far more to start.
COMPILED_PIECE, EAGER_PIECE, AUTOMATIC_PIECE = 2**14, 2**16, 2**18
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


def _step(
    curve: Curve, settings: Settings, rough: bool, carried: tuple[State, Array]
) -> tuple[State, Array]:
    backend, xp, (state, values), tol = curve.backend, curve.xp, carried, settings.tol
    params, running = state.params, state.status == RUNNING
    found = tree_map(backend.constant, jacobian(curve, params, values, state.probe, rough=rough))
    residual, norms = curve.residual(values), found.norms
    cost, fresh = curve.norm(residual), state.steps == 0
    scale = xp.maximum(state.scale, xp.where(norms < xp.inf, norms, 0.0))
    unit, per_cost = 1 / nonzero(backend, scale), 1 / nonzero(backend, cost)
    columns, fixed = found.columns * unit, None
    downhill = backend.row_products(columns, residual)
    if curve.lower is not None:
        fixed = (params <= curve.lower) & ~(downhill > 0) | (params >= curve.upper) & ~(
            downhill < 0
        )
        columns, norms = xp.where(fixed, 0.0, columns), xp.where(fixed, 0.0, norms)
        downhill = xp.where(fixed, 0.0, downhill)

    damping = xp.where(running, xp.where(state.bare, 0.0, state.damping), 1.0)
    solution = _solve(curve, columns, residual, fixed, damping)
    scaled, linear = inward(backend, solution.coef), inward(backend, solution.status)
    relative, change = scaled * per_cost, scaled * unit
    promised = xp.sum(relative * (downhill * per_cost + damping * relative), axis=0, keepdims=True)

    # How far the step goes, beside each parameter and beside what the data can tell of it.
    floor = (ROUNDING * curve.model.eps) * (
        curve.size + xp.sum(norms * xp.abs(params), axis=0, keepdims=True)
    )
    reach = norms * xp.abs(params) + (cost + floor / tol)
    moved = xp.max(norms * xp.abs(change) / nonzero(backend, reach), axis=0, keepdims=True)
    noise = floor * per_cost
    noise = noise * (2 + noise)
    quiet, perfect = promised <= noise, cost <= 4 * floor

    allowance = noise
    if not settings.near:  # a symmetric start can sit on a saddle, which a small push leaves
        pushed = fresh & ~perfect
        signs = xp.cos(backend.cast(backend.arange(params.shape[0]), params.dtype) ** 2)[
            :, None, None
        ]
        push = xp.minimum(cost * unit, xp.where(params == 0, xp.inf, xp.abs(params)))
        change = xp.where(pushed & (norms > 0), change + tol**0.5 * signs * push, change)
        allowance, quiet = (
            xp.where(pushed, noise + 4 * params.shape[0] ** 2 * tol, noise),
            quiet & ~pushed,
        )
    trial = curve.approached(
        params, xp.where(running & xp.isfinite(change), params + change, params)
    )
    expected = promised
    if fixed is not None:
        left = curve.norm(residual - xp.sum(columns * ((trial - params) * scale), axis=0))
        expected = 1 - (left * per_cost) ** 2
    tried = backend.constant(curve.values(trial))
    gain = 1 - (curve.norm(curve.residual(tried)) * per_cost) ** 2
    gain = xp.where(cost == 0, 0.0, gain)
    harmless = (promised <= allowance) & (gain >= -allowance)
    accepted = (
        ((gain > 1e-4 * expected) & (gain > 0) | harmless) & running & (found.sound | (not rough))
    )
    ratio = xp.where(harmless, 1.0, gain / nonzero(backend, expected))

    rate = moved / nonzero(backend, state.moved)
    remaining = moved * xp.where(rate < 0.1, 0.1, at_most(backend, rate / xp.abs(1 - rate), 10.0))
    remaining = xp.where(state.steps > USUAL_STEPS, xp.maximum(remaining, 2 * moved), remaining)
    small = promised <= tol + noise
    at_floor = (rate > 0.9) & (state.idle > 1) & (quiet | ~accepted) & (moved <= tol**0.5)
    close = small & ((remaining <= tol) | at_floor)
    if not settings.near:
        close = close & ~pushed
    steps = state.steps + backend.cast(running, state.steps.dtype)
    idle = xp.where(accepted & (gain > noise), 0, state.idle + 1)
    stalled = (steps >= settings.max_steps) | (idle > PATIENCE) | (linear >= INVALID_DATA)
    first = xp.where(state.first == 0, found.norms, state.first)
    if rough:  # the accurate steps take over at the first doubt
        leaves = small & (remaining <= 10 * tol) | quiet | ~found.sound | (idle > 3) | stalled
        outcome = xp.where(leaves | (steps + 1 >= settings.max_steps), OK, state.status)
    else:
        converged = close & state.bare & found.sound & (linear < INVALID_DATA)
        outcome = xp.where(stalled, NOT_CONVERGED, state.status)
        verdict = partial(
            _verdict,
            curve,
            params,
            change,
            found.norms,
            scale,
            first,
            fixed,
            perfect,
            linear,
        )
        outcome = backend.when(converged, verdict, outcome)

    shrink = 1 - (2 * ratio - 1) ** 3
    shrink = xp.where(shrink > RELIEF, shrink, RELIEF)
    damping = xp.where(
        state.bare, state.damping, state.damping * xp.where(accepted, shrink, state.growth)
    )
    good = accepted & (ratio > 0.25)
    wary = state.wary | state.bare & ~good
    bare = xp.where(
        state.bare,
        good,
        quiet | close | ~wary & (ratio > 0.75) & accepted & (damping < LIGHT_DAMPING),
    )
    new = State(
        xp.where(accepted, trial, params), scale, first, found.probe,
        xp.where(damping < curve.model.eps**2, curve.model.eps**2, damping),
        xp.where(accepted | state.bare, 2.0, 2 * state.growth),
        xp.where(accepted | state.bare, moved, state.moved),
        bare, wary, idle, steps, outcome,
    )  # fmt: skip
    if not backend.certainly(running):
        new = tree_map(partial(xp.where, running), new, state)
    return new, tried if backend.certainly(accepted) else xp.where(accepted[0, ...], tried, values)


def _verdict(
    curve: Curve, params: Array, change: Array, norms: Array, most: Array, first: Array,
    fixed: Array | None, perfect: Array, linear: Array,
) -> Array:  # fmt: skip
    """The status where the steps have ended. They also end where a parameter has no effect left."""
    xp, root = curve.xp, curve.model.eps**0.5
    size, began = xp.abs(params), xp.abs(curve.start)
    larger = xp.maximum(size, began)
    # Its whole effect is lost in rounding, or nearly so while it still moves.
    effect = (
        norms * larger * xp.where(xp.abs(change) > 1e-3 * larger, root**0.5, xp.ones_like(size))
    )
    faint = (effect <= ROUNDING * curve.model.eps * curve.size) & (
        (began > 0) | (norms <= root * most)
    )
    faint = faint if fixed is None else faint & ~fixed
    deficient = linear == RANK_DEFICIENT
    away = faint & (~perfect | (size > 1.01 * began) & (began > 0)) | deficient & (
        root * norms > first
    )
    status = xp.where(xp.any(faint, axis=0, keepdims=True), RANK_DEFICIENT, linear)
    return xp.where(xp.any(away, axis=0, keepdims=True), NOT_CONVERGED, status)


def _round(
    backend: Backend, options: Options, model: Model, settings: Settings, rough: bool,
    inputs: tuple[Array, ...],
) -> State:  # fmt: skip
    xp, split = backend.xp, len(Data._fields)
    curve = Curve(backend, options, model, Data(*inputs[:split]))
    state = tree_map(partial(inward, backend), State(*inputs[split:]))
    values = backend.constant(curve.values(state.params))
    bad = ~xp.isfinite(curve.norm(curve.residual(values))) | ~xp.all(
        xp.isfinite(state.params), axis=0
    )
    bad = bad if curve.spoilt is None else bad | curve.spoilt
    status = xp.where(
        curve.design.count[:, 0, 0, :] == 0, NO_DATA, xp.where(bad, INVALID_DATA, state.status)
    )
    begun = xp.count_nonzero(status == RUNNING)

    def again(carried: tuple[State, Array]) -> Array:
        return THINNED * xp.count_nonzero(carried[0].status == RUNNING) > begun

    step = partial(_step, curve, settings, rough)
    state, _ = backend.repeat(
        step, (state._replace(status=status), values), again, settings.max_steps
    )
    return tree_map(partial(outward, backend), state)


def piece_size(backend: Backend, data: Data) -> int:
    """The problems that are worked on at once."""
    if backend.traits().kind == "gpu":
        return backend.block() // (8 * data.y.shape[-2] * data.start.shape[-2])
    eager = AUTOMATIC_PIECE if backend.automatic else EAGER_PIECE
    return (COMPILED_PIECE if backend.compiles else eager) // data.y.shape[-2]


def minimise(
    backend: Backend, options: Options, model: Model, settings: Settings, data: Data
) -> State:
    """Iterate from `data.start`, which is within the bounds."""
    xp, (count, _, rows, _), order = backend.xp, data.y.shape, data.start.shape[-2]
    sizes = Sizes(count * USUAL_STEPS, 1, max(rows, order), order, 1, options.bits, *[False] * 6)
    route = estimate(sizes, "primal", *backend.worker().costs()).route
    options = options._replace(
        route=route if route in ("batch", "cuda") and data.lower is None else None
    )

    def each(value: float, dtype: object = options.dtype, length: int = 1) -> Array:
        return backend.full((count, 1, length, 1), value, dtype)

    start = data.start + each(0.0)
    state = State(
        params=start, scale=each(0.0, length=order), first=each(0.0, length=order),
        probe=xp.where(start == 0, 1.0, xp.abs(start)), damping=each(FIRST_DAMPING),
        growth=each(2.0), moved=each(math.inf), bare=each(settings.near, xp.bool),
        wary=each(False, xp.bool), idle=each(0, xp.int32), steps=each(0, xp.int32),
        status=each(RUNNING, xp.int32),
    )  # fmt: skip

    def rounds(rough: bool, state: State) -> State:
        solve = partial(_round, backend, options, model, settings, rough)

        def one(state: State) -> State:
            running = (state.status == RUNNING)[..., 0, 0]
            return backend.redo(
                running, solve, (*data, *state), state, piece_size(backend, data), dense=True
            )

        return backend.repeat(one, state, lambda s: xp.any(s.status == RUNNING), settings.max_steps)

    if model.slopes is None and settings.max_steps > 1:
        state = rounds(True, state)
        status = xp.where(state.status == OK, RUNNING, state.status)
        # The rough steps tended to another point, so their sizes say nothing of the next ones.
        bare, moved = state.bare | (state.moved < settings.tol**0.5), each(math.inf)
        state = state._replace(status=status, bare=bare, moved=moved, idle=0 * state.idle)
    return rounds(False, state)
