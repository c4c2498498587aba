"""Checks on four forced host devices. `test_sharding.py` runs each in a process of its own."""

import math
import re
import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import lsq_xp as lsq

COLLECTIVE = (
    r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)


def largest_transfer(function, *arrays):
    """The most elements that any collective of the compiled program moves."""
    text = jax.jit(function).lower(*arrays).compile().as_text()
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(re.findall(COLLECTIVE, text)))
    return max((math.prod(int(n) for n in shape.split(",") if n) for shape in shapes), default=0)


def fit(X, y):
    return lsq.lstsq(X, y, weights=y**2, intercept=True, stats=True)


def loss(X, y):
    return lsq.lstsq(X, y, alpha=1e-3).predict(X).var(axis=-1).sum()


def check(function, X, y, placed, most):
    found, right = jax.jit(function)(*placed), jax.jit(function)(X, y)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-7, atol=1e-10), found, right)
    moved = largest_transfer(function, *placed)
    assert moved <= most, moved
    return found


def batch(place, mesh):
    X, y = data(4000, 12, 3)
    X[[5, 6, 3999], :, 1] = X[[5, 6, 3999], :, 0]
    placed = place(X, "d"), place(y, "d")
    for function in fit, jax.vmap(fit):
        found = check(function, X, y, placed, 1)
        assert_array_equal(np.flatnonzero(found.status), [5, 6, 3999])
        assert found.coef.sharding.shard_shape((4000, 3)) == (1000, 3)
    assert lsq.lstsq(placed[0], placed[1], alpha=1.0).coef.sharding.shard_shape((4000, 3)) == (
        1000,
        3,
    )
    check(jax.grad(loss), X, y, placed, 1)
    check(fit, X[:1], y, (X[:1], placed[1]), 1)
    check(jax.shard_map(fit, mesh=mesh, in_specs=P("d"), out_specs=P("d")), *placed, placed, 0)
    check(
        jax.shard_map(jax.grad(loss), mesh=mesh, in_specs=P("d"), out_specs=P("d")),
        *placed,
        placed,
        0,
    )


def rows(place, mesh):
    X, y = data(40_036, 3)
    for dependent in False, True:
        X[:, 1] = X[:, 0] if dependent else X[:, 1]
        placed = place(X, "d"), place(y, "d")
        assert check(fit, X, y, placed, 200).rank == 3 - dependent
    check(jax.grad(loss), X, y, placed, 200)


def data(*shape):
    rng = np.random.default_rng(0)
    return rng.normal(size=shape), rng.normal(size=shape[:-1])


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_enable_x64", True)
    name, kind = sys.argv[1:]
    mesh = jax.make_mesh((4,), ("d",), (AxisType[kind],))
    {"batch": batch, "rows": rows}[name](
        lambda a, *spec: jax.device_put(a, NamedSharding(mesh, P(*spec))), mesh
    )
