"""Nonlinear fits through each interface, beside a loop over SciPy and vmapped optimistix."""

from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import pytest
import scipy.optimize
from array_api_compat import array_namespace

import lsq_xp as lsq
from benchmarks.test_models import through

# The loop's time is in proportion to the count, so it runs on this many and is scaled.
LOOPED = 1_000


def peak(x, height, centre, width, floor):
    return height * array_namespace(x).exp(-0.5 * ((x - centre) / width) ** 2) + floor


def saturation(x, top, half):
    return top * x / (half + x)


def decay(x, amplitude, rate, offset):
    return amplitude * array_namespace(x).exp(rate * x) + offset


def power(x, amplitude, exponent):
    return amplitude * x**exponent


# Name: the model, the count, x, the start, and the law that needs none.
JOBS = {
    "peaks-20000x64": (peak, 20_000, np.linspace(0, 10, 64), [3, 5, 1, 1], None),
    "saturation-100000x12": (saturation, 100_000, np.geomspace(0.2, 20, 12), [3, 2], None),
    "decays-20000x64": (
        decay, 20_000, np.linspace(0, 10, 64), [3, -0.5, 1],
        lambda x, y: lsq.exponential_fit(x, y, offset=True),
    ),
    "powers-20000x64": (power, 20_000, np.linspace(1, 10, 64), [3, -0.7], lsq.power_fit),
    "one-peak-64": (peak, 1, np.linspace(0, 10, 64), [3, 5, 1, 1], None),
}  # fmt: skip


@lru_cache(1)
def prepared(job):
    model, count, x, p0, law = JOBS[job]
    rng = np.random.default_rng(0)
    truth = p0 * rng.uniform(0.85, 1.15, (count, len(p0)))
    y = model(x, *truth.T[..., None]) + 0.05 * rng.normal(size=(count, len(x)))

    def ours(x, y):
        return (law(x, y) if law else lsq.curve_fit(model, x, y, p0)).params

    plain = PLAIN.get(model, model)  # SciPy does not pay for finding the namespace

    def loop():
        return np.array([scipy.optimize.curve_fit(plain, x, own, p0)[0] for own in y[:LOOPED]])

    def one(x, y):
        solver = optimistix.LevenbergMarquardt(1e-8, 1e-8)
        start = jnp.asarray(p0, float)
        return optimistix.least_squares(
            lambda p, _: model(x, *p) - y, solver, start, throw=False
        ).value

    return (x, y), ours, loop, jax.vmap(one, (None, 0))


PLAIN = {
    peak: lambda x, a, centre, width, c: a * np.exp(-0.5 * ((x - centre) / width) ** 2) + c,
    decay: lambda x, a, rate, c: a * np.exp(rate * x) + c,
}


@pytest.mark.parametrize("name", ["numpy", "torch", "jit", "peer", "optimistix"])
@pytest.mark.parametrize("job", JOBS, scope="module")
def test_nonlinear(race, job, name):
    arrays, ours, loop, mapped = prepared(job)
    call = (
        through("jit", arrays, mapped, None)
        if name == "optimistix"
        else through(name, arrays, ours, loop)
    )
    scale = max(len(arrays[1]) / LOOPED, 1) if name == "peer" else 1
    found = np.from_dlpack(race("nonlinear fits, ms", job, name, call, scale))[:LOOPED]
    np.testing.assert_allclose(found, ours(arrays[0], arrays[1][:LOOPED]), rtol=1e-4)
