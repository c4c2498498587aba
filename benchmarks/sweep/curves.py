"""Jobs for the fits of series."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import scipy.optimize
from array_api_compat import array_namespace

import lsq_xp as lsq
from benchmarks.sweep import linear
from benchmarks.sweep.job import Job
from benchmarks.test_nonlinear import PLAIN, decay, peak, power

KINDS = "small", "batch", "long"
LOOPED = 200


def powers(order, x):
    xp = array_namespace(x)
    columns = [xp.ones_like(x)]
    for _ in range(order):
        columns.append(columns[-1] * x)
    return xp.stack(columns, axis=-1)


def waves(order, x):
    xp = array_namespace(x)
    columns = [wave(np.pi * k * x) for k in range(1, order + 1) for wave in (xp.cos, xp.sin)]
    return xp.stack([xp.ones_like(x), *columns], axis=-1)


def bumps(order, x):
    xp = array_namespace(x)
    centres = np.linspace(-1, 1, order + 1).tolist()
    return xp.stack([xp.exp(-((order * (x - centre)) ** 2)) for centre in centres], axis=-1)


LINEAR = {
    "polynomial_fit": (powers, lambda n, x, y, **rest: lsq.polynomial_fit(x, y, n, **rest)),
    "fourier_fit": (waves, lambda n, x, y, **rest: lsq.fourier_fit(x, y, n, period=2, **rest)),
    "basis_fit": (bumps, lambda n, x, y, **rest: lsq.basis_fit(partial(bumps, n), x, y, **rest)),
}


def linear_curve(name, kind, option, draw):
    (basis, fit), shape = LINEAR[name], draw.series(kind)
    order, y = draw.between(1, min(5, shape[-1] // 8)), draw.normal(*shape)
    x = np.linspace(-1, 1, shape[-1], endpoint=False, dtype=draw.dtype)
    x = x + draw.uniform(0, 1 / len(x), *shape) if option == "own x" else x
    arrays = x, draw.gappy(y) if option == "gaps" else y
    arrays += (draw.uniform(0.5, 2, *shape),) * (option == "weights")
    keywords = {"gaps": {"nan_policy": "omit"}, "stats": {"stats": True}}.get(option, {})

    def ours(x, y, weights=None):
        found = fit(order, x, y, weights=weights, **keywords)
        return found.stats.cov if option == "stats" else found.coef

    def peer(solve, x, y, *weights):
        X, xp = basis(order, x), array_namespace(x)
        if y.ndim == 1 or option not in ("plain", "stats"):
            return linear.by_hand(option, solve, X, y, *weights)
        coef = solve(X, y.mT).mT
        if option == "plain":
            return coef
        variance = xp.sum((y - coef @ X.mT) ** 2, axis=-1) / (X.shape[0] - X.shape[1])
        return xp.linalg.inv(X.mT @ X) * variance[:, None, None]

    solvers = {"gelsy": partial(linear.with_scipy, "gelsy"), "torch": linear.with_torch}
    solvers |= {"numpy": linear.with_numpy} if kind != "batch" else {}
    peers = {label: partial(peer, solve) for label, solve in solvers.items()}
    jax_peers = {"jnp": partial(peer, linear.with_jnp)}
    return Job((*shape, order), arrays, ours, peers, jax_peers, tolerance=1e4)


NONLINEAR = {
    "curve_fit": (peak, (0, 10), [3, 5, 1, 1], None),
    "exponential_fit": (decay, (0, 10), [3, -0.5, 1], partial(lsq.exponential_fit, offset=True)),
    "power_fit": (power, (1, 10), [3, -0.7], lsq.power_fit),
}


def nonlinear_curve(name, kind, option, draw):
    draw.scale /= 2
    (model, span, p0, law), shape = NONLINEAR[name], draw.series(kind)
    x = np.linspace(*span, shape[-1], dtype=draw.dtype)
    truth = np.asarray(p0, x.dtype) * draw.uniform(0.85, 1.15, *shape[:-1], len(p0))
    y = model(x, *truth.T[..., None]) + 0.05 * draw.normal(*shape)
    keywords = {"gaps": {"nan_policy": "omit"}, "bounds": {"bounds": (0, 9)}}.get(option, {})
    fit = law or partial(lsq.curve_fit, model, p0=p0)

    def loop(x, y):
        one = partial(scipy.optimize.curve_fit, PLAIN.get(model, model), x, p0=p0, **keywords)
        return one(y)[0] if y.ndim == 1 else np.array([one(own)[0] for own in y[:LOOPED]])

    def one(x, y):
        solver = optimistix.LevenbergMarquardt(*[float(np.finfo(x.dtype).eps) ** 0.5] * 2)
        return optimistix.least_squares(
            lambda p, _: jnp.where(y == y, model(x, *p) - y, 0), solver, jnp.asarray(p0, x.dtype),
            throw=False,
        ).value  # fmt: skip

    return Job(
        shape,
        (x, draw.gappy(y) if option == "gaps" else y),
        lambda x, y: fit(x, y, stats=option == "stats", **keywords).params,
        {"scipy": loop},
        {"optimistix": jax.vmap(one, (None, 0)) if kind == "batch" else one},
        share=min(LOOPED / shape[0], 1) if kind == "batch" else 1,
        tolerance=1e-3 / np.finfo(x.dtype).eps,
    )


JOBS = {
    **{
        f"{name}, {kind}, {option}": partial(linear_curve, name, kind, option)
        for name in LINEAR
        for kind in KINDS
        for option in ("plain", "gaps", "weights", "stats", "own x")
        if kind == "batch" or option in ("plain", "gaps", "stats")
    },
    **{
        f"{name}, {kind}, {option}": partial(nonlinear_curve, name, kind, option)
        for name in NONLINEAR
        for kind in KINDS
        for option in ("plain", "gaps", "stats", *["bounds"] * (name == "curve_fit"))
        if kind == "batch" or option == "plain"
    },
}
