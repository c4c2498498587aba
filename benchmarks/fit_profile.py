"""Fit the built-in prices: `python -m benchmarks.fit_profile numpy|jax [trials]`.

It is `calibrate` with many more trials, drawn at random, and it prints the prices without saving.
"""

import importlib
import sys

import numpy as np

from lsq_xp import _calibration as calibration
from lsq_xp.__main__ import MODULES
from lsq_xp._backends import backend_for
from lsq_xp._cost import work
from lsq_xp._cost.sizes import Sizes


def draw(rng, traits, prices):
    """A trial that its route can take, in 50 ms or so at the most."""

    def spread(low, high):
        return int(np.exp(rng.uniform(np.log(low), np.log(high + 1))))

    route = str(rng.choice([*traits.routes, "blocks", "shared"]))
    while True:
        short, near = spread(3, 700), rng.random() < 0.6
        long = int(short * rng.uniform(1, 2)) if near else short * spread(2, 20_000)
        rows, columns = (long, short) if rng.random() < 0.7 else (short, long)
        method = "dual" if rows < columns or (near and rng.random() < 0.4) else "primal"
        count, targets = spread(4, 50_000), spread(2, 20_000)
        designs, sharers, targets = [(1, 1, 1), (count, 1, 1), (1, count, 1), (1, 1, targets)][
            rng.integers(4)
        ]
        own = sharers > 1
        sizes = Sizes(designs, sharers, rows, columns, targets, 64, False, own, own, *[False] * 3)
        counted = (
            work.count(route, sizes, method, traits) if work.takes(route, sizes, method) else 0
        )
        if counted and np.dot(counted, prices) < 0.05:
            return calibration.Trial(route, method, designs, sharers, rows, columns, targets)


def main(library, count="200"):
    xp = importlib.import_module(MODULES[library])
    if library == "jax":
        sys.modules["jax"].config.update("jax_enable_x64", True)
    backend, rng = backend_for(like=xp.zeros(1)), np.random.default_rng(0)
    traits, profile = backend.costs()
    trials = [draw(rng, traits, profile.prices) for _ in range(int(count))]
    measured = [calibration.run(backend, t, int(rng.choice([32, 64, 64]))) for t in trials]
    prices = calibration.fit_prices(measured, profile.prices)
    print(", ".join(f"{name}={price:.2g}" for name, price in prices._asdict().items() if price))
    errors = [
        np.log(np.dot(counted._replace(kernel_start=0), prices) / s) for counted, s in measured
    ]
    print(
        f"a prediction is off by a factor of {np.exp(np.median(np.abs(errors))):.2f} at the median"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
