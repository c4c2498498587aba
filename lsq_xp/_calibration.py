"""Measuring the prices of work, by timing the first rung itself on a list of trial batches."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lsq_xp._backends import backend_for
from lsq_xp._backends.base import Backend
from lsq_xp._cost import work
from lsq_xp._cost.profile import Profile, built_in, save
from lsq_xp._cost.sizes import Sizes
from lsq_xp._linear import lstsq
from lsq_xp._problem import Array, Method, Options, Problem, tree_map
from lsq_xp._solver.ladder import first_rung

# No trial starts after this many seconds, which leaves the last one room to end within thirty.
DEADLINE = 22.0
# A trial is repeated for this long, and its fastest run counts.
TRIAL_SECONDS = 0.15
# How strongly each price is held to its built-in share of the whole, against one trial's pull.
PRIOR = 0.1


class Trial(NamedTuple):
    route: str
    method: Method
    designs: int
    sharers: int  # each with weights of its own
    rows: int
    columns: int
    targets: int = 1


# Each leans on a different price. Those that matter most come first.
TRIALS = [
    Trial("blocks", "primal", 1, 1, 20_000, 200),
    Trial("blocks", "primal", 1, 1, 900, 800),
    Trial("blocks", "primal", 300, 1, 70, 40),
    Trial("shared", "dual", 1, 300, 60, 50),
    Trial("shared", "primal", 1, 300, 70, 50),
    Trial("batch", "primal", 20_000, 1, 24, 4),
    Trial("cuda", "primal", 100_000, 1, 32, 4),
    Trial("blocks", "dual", 1, 1, 150, 250, 1_000),
    Trial("qr", "primal", 1, 1, 400, 100, 1_000),
    Trial("qr", "primal", 1, 1, 6_000, 300),
    Trial("blocks", "primal", 1, 1, 100, 20),
    Trial("batch", "primal", 500, 1, 200, 40),
    Trial("batch", "dual", 1, 500, 50, 50),
    Trial("sweep", "primal", 1, 1, 200_000, 12),
    Trial("blocks", "primal", 1, 100, 300, 60),
    Trial("blocks", "primal", 1, 1, 200_000, 12),
    Trial("batch", "primal", 64, 1, 300, 150),
    Trial("batch", "primal", 16, 1, 20, 4),
    Trial("cuda", "primal", 10_000, 1, 256, 16),
    Trial("sweep", "primal", 1, 1, 30_000, 100),
    Trial("qr", "primal", 1, 1, 100, 5, 30_000),
    Trial("shared", "primal", 1, 20_000, 100, 12),
    Trial("blocks", "dual", 20, 1, 150, 200),
    Trial("batch", "primal", 500, 1, 40, 20, 16),
    Trial("blocks", "dual", 1, 1, 100, 20_000),
    Trial("qr", "primal", 1, 1, 10_000, 30),
]
# A GPU needs this many times the problems, or the rows, to be kept busy.
GPU_SCALE = 16


def calibrate(like: Any = None) -> Profile:
    """Measure this machine for the cost model, and use the result from now on.

    It takes under 30 seconds, shows a progress bar, and saves the profile in the user's cache
    folder, where later programs find it. Run it on an idle machine.

    Parameters
    ----------
    like : array, optional
        Measure the library and device of this array. The default is NumPy, whose profile also
        serves PyTorch on the CPU.

    Returns
    -------
    Profile
    """
    from tqdm.auto import tqdm

    deadline, backend = time.monotonic() + DEADLINE, backend_for(like=like).worker()
    traits, device = backend.traits(), backend.device_name()
    trials = [trial for trial in TRIALS if trial.route in traits.routes]
    measured: list[tuple[work.Work, float]] = []
    for trial in tqdm(trials, f"Calibrating {traits.library}", unit="trial"):
        if traits.kind == "gpu":
            axis = "sharers" if trial.sharers > 1 else "designs"
            trial = trial._replace(**{axis: getattr(trial, axis) * GPU_SCALE})
        if time.monotonic() < deadline or not measured:
            measured.append(run(backend, trial, backend.widest_bits()))
    return save(traits.library, device, fit_prices(measured, built_in(traits, device).prices))


def run(backend: Backend, trial: Trial, bits: int) -> tuple[work.Work, float]:
    """What the model counts for a trial, and the seconds that it takes."""
    rng, dtype = np.random.default_rng(0), backend.floating(bits)
    designs, sharers, rows, columns, targets = trial[2:]
    draw: Any = partial(rng.random, dtype=f"float{bits}")
    problem = Problem(
        draw((designs, 1, rows, columns)) - 0.5,
        draw((designs, 1, rows, targets)),
        draw((1, sharers, rows, 1)) + 0.5 if sharers > 1 else None,
        np.full((1, 1, 1, 1), rows * columns / 100),
    )
    problem = tree_map(partial(backend.to_device, dtype=dtype), problem)
    options = Options(dtype, bits, trial.method, route=trial.route)
    sizes = Sizes.of(options, problem, False)
    call = partial(backend.run, _solve, (options, sizes), (4,) * 4, *problem)
    seconds = fastest(lambda: backend.wait(call()), TRIAL_SECONDS)
    return work.count(trial.route, sizes, trial.method, backend.traits()), seconds


def _solve(backend: Backend, options: Options, sizes: Sizes, *problem: Array) -> Array:
    return first_rung(backend.for_first_rung(), options, Problem(*problem), sizes).coef[:1, :1, ...]


def fastest(call: Callable[[], Any], seconds: float) -> float:
    """The least time of a call, warm, over two runs or more."""
    call()
    times: list[float] = []
    while len(times) < 2 or sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def fit_prices(measured: list[tuple[work.Work, float]], prior: work.Work) -> work.Work:
    """Gauss-Newton on the logarithms of the times and the prices, which keeps the prices positive.

    The unknowns are one factor for each price, which the penalty holds near one, and one for all.
    """
    counts, seconds = (np.array(column, float) for column in zip(*measured, strict=True))
    counts[:, work.Work._fields.index("kernel_start")] = 0  # a warm call does not pay it
    own, common = np.zeros(len(prior)), 0.0
    for _ in range(30):
        parts = counts * prior * np.exp(own + common)
        shares = parts / parts.sum(axis=1, keepdims=True)
        aim = np.log(seconds / parts.sum(axis=1)) + shares @ own + common
        fit = lstsq(shares, aim, alpha=PRIOR, intercept=True)
        own, common = (own + fit.coef) / 2, (common + float(fit.intercept)) / 2
    prices = work.Work(*np.multiply(prior, np.exp(own + common)).tolist())
    return prices._replace(kernel_start=prior.kernel_start)
