"""Each way to solve a workload: a function from NumPy arrays to a call that is ready to time."""

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import scipy.linalg
import torch

import lsq_xp as lsq
from benchmarks.workloads import bare

jax.config.update("jax_enable_x64", True)


def ours(X, y):
    return lsq.lstsq(X, y).coef


def lineax_qr(X, y):
    return lineax.linear_solve(lineax.MatrixLinearOperator(X), y, lineax.QR()).value


def mapped(solve):
    return lambda X, y: (jax.vmap(solve) if X.ndim == 3 else solve)(X, y)


def on_numpy(solve):
    return lambda X, y: lambda: solve(X, y)


def on_torch(solve):
    return lambda X, y: on_numpy(solve)(torch.from_numpy(X), torch.from_numpy(y))


def on_jax(solve, transform=jax.jit):
    def prepare(X, y):
        function, arrays = transform(solve), (jnp.asarray(X), jnp.asarray(y))
        jax.block_until_ready(function(*arrays))
        return lambda: jax.block_until_ready(function(*arrays))

    return prepare


def scipy_with(driver):
    def solve(X, y):
        return scipy.linalg.lstsq(X, y[..., None], lapack_driver=driver, check_finite=False)[0]

    return on_numpy(solve)


CONTENDERS = {
    "numpy": on_numpy(ours),
    "torch": on_torch(ours),
    "jit": on_jax(ours),
    "eager": on_jax(ours, lambda solve: solve),
    "bare": on_numpy(bare(np)),
    "bare-jit": on_jax(bare(jnp)),
    "gelsd": scipy_with("gelsd"),
    "gelsy": scipy_with("gelsy"),
    "torch.linalg": on_torch(lambda X, y: torch.linalg.lstsq(X, y[..., None]).solution),
    "jnp.linalg": on_jax(mapped(lambda X, y: jnp.linalg.lstsq(X, y)[0])),
    "lineax": on_jax(mapped(lineax_qr)),
}
