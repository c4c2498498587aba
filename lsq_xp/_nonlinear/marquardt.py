"""Levenberg-Marquardt on a batch, in rounds that each gather the problems still running."""

import math
from functools import partial

from lsq_xp._backends.base import Backend
from lsq_xp._cost.choice import estimate
from lsq_xp._cost.sizes import Sizes
from lsq_xp._nonlinear.curve import Curve, Data, Model, inward, outward
from lsq_xp._nonlinear.step import FIRST_DAMPING, RUNNING, USUAL_STEPS, Settings, State, advance
from lsq_xp._problem import Array, Options, tree_map
from lsq_xp._status import INVALID_DATA, NO_DATA, OK

# A round ends for a piece when no more than one in this many of its problems is still running.
THINNED = 4
# Values in a piece: for a compiler, which pays for empty places too, for eager code on a CPU,
# and for that with automatic derivatives, whose operations each cost far more to start.
COMPILED_PIECE, EAGER_PIECE, AUTOMATIC_PIECE = 2**14, 2**16, 2**18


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

    step = partial(advance, curve, settings, rough)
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
