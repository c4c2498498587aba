"""Jobs for `lstsq`, `pinv` and `summarize`."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import scipy.linalg
import torch
from array_api_compat import array_namespace

import lsq_xp as lsq
from benchmarks.contenders import lineax_qr
from benchmarks.sweep.job import Job
from benchmarks.workloads import gram_products

DESIGNS = "small", "batch", "wide batch", "broad batch", "tall", "wide", "square"
OPTIONS = (
    "plain", "weights", "intercept", "ridge", "gaps", "stats", "targets", "shared", "fortran",
    "strided", "correlated", "deficient", "complex",
)  # fmt: skip
ALPHA = 0.5


def cutoff(X):
    return 100 * float(np.finfo(X.dtype).eps)


def with_scipy(driver, X, Y):
    return scipy.linalg.lstsq(X, Y, cutoff(X), lapack_driver=driver, check_finite=False)[0]


def with_torch(X, Y):
    return torch.linalg.lstsq(torch.from_numpy(X), torch.from_numpy(Y), cutoff(X)).solution.numpy()


def with_numpy(X, Y):
    return np.linalg.lstsq(X, Y, cutoff(X))[0]


def with_jnp(X, Y):
    solve = jnp.vectorize(
        lambda a, b: jnp.linalg.lstsq(a, b, cutoff(a))[0], signature="(n,m),(n,k)->(m,k)"
    )
    return solve(X, Y)


def with_lineax(X, Y):
    return jnp.vectorize(lineax_qr, signature="(n,m),(n)->(m)")(X[..., None, :, :], Y.mT).mT


def by_hand(option, solve, X, y, weights=None):
    """An option as a user would spell it for a plain solver."""
    xp, (rows, columns) = array_namespace(X), X.shape[-2:]
    if option == "shared":
        return solve(X[0], y.mT).mT
    Y = y if option == "targets" else y[..., None]
    if option == "gaps":
        X, Y = xp.where(Y == Y, X, 0), xp.where(Y == Y, Y, 0)
    elif option == "weights":
        X, Y = (own * weights[..., None] ** 0.5 for own in (X, Y))
    elif option == "intercept":
        X, Y = (own - xp.mean(own, axis=-2, keepdims=True) for own in (X, Y))
    elif option == "ridge":
        root = ALPHA**0.5 * xp.eye(min(rows, columns), dtype=X.dtype)
        root = xp.broadcast_to(root, (*X.shape[:-2], *root.shape))
        X = xp.concat([X, root], axis=-2 if rows >= columns else -1)
        Y = xp.concat([Y, 0 * root[..., :1]], axis=-2) if rows >= columns else Y
    coef = solve(X, Y)[..., :columns, :]
    if option == "stats":
        variance = xp.sum((Y - X @ coef) ** 2, axis=-2, keepdims=True) / (rows - columns)
        return xp.linalg.inv(X.mT @ X) * variance
    return coef if option == "targets" else coef[..., 0]


def problem(draw, shape, option):
    X, (rows, columns) = draw.normal(*shape), shape[-2:]
    y, long = draw.normal(*shape[:-1]), X if rows >= columns else X.mT
    match option:
        case "weights":
            return X, y, draw.uniform(0.5, 2, *y.shape)
        case "gaps":
            y = draw.gappy(y)
        case "targets":
            y = draw.normal(*y.shape, max(2, min(draw.between(2, 100), 2 * rows, 2 * columns)))
        case "shared":
            X, y = X[:1], draw.normal(X.size // max(rows, columns), rows)
        case "fortran":
            X, y = np.asfortranarray(X), np.asfortranarray(y)
        case "strided":
            X = np.repeat(X, 2, axis=-1)[..., ::2]
        case "correlated":
            long[...] = long[..., :1] + condition(draw) ** -1 * long
        case "deficient":
            long[..., -1] = long[..., 0]
        case "complex":
            X, y = X + 1j * draw.normal(*shape), y + 1j * draw.normal(*y.shape)
    return X, y


def condition(draw):
    return {"float64": 1e5, "float32": 30}[draw.dtype]


def lstsq(kind, option, draw):
    shape = draw.design(kind)
    keywords = {
        "intercept": {"intercept": True}, "ridge": {"alpha": ALPHA}, "gaps": {"nan_policy": "omit"},
        "stats": {"stats": True},
    }.get(option, {})  # fmt: skip

    def ours(X, y, weights=None):
        fit = lsq.lstsq(X, y, weights=weights, **keywords)
        return fit.stats.cov if option == "stats" else fit.coef

    solvers = {"gelsy": partial(with_scipy, "gelsy"), "torch": with_torch}
    solvers |= {"numpy": with_numpy} if len(shape) == 2 or option == "shared" else {}
    full_rank = option != "deficient" and not ("wide" in kind and option in ("gaps", "intercept"))
    jax_solvers = {"jnp": with_jnp} | ({"lineax": with_lineax} if full_rank else {})
    peers = ({n: partial(by_hand, option, f) for n, f in s.items()} for s in (solvers, jax_solvers))
    products = 0 if option == "shared" else gram_products(shape) * (4 if option == "complex" else 1)
    tolerance = 1e3 * (condition(draw) ** 1.5 if option == "correlated" else 1)
    return Job(shape, problem(draw, shape, option), ours, *peers, products, tolerance=tolerance)


def pinv(kind, draw):
    shape = draw.design(kind)
    peers = {
        "numpy": lambda X: np.linalg.pinv(X, cutoff(X)),
        "torch": lambda X: torch.linalg.pinv(torch.from_numpy(X), rtol=cutoff(X)).numpy(),
    }
    jax_peers = {"jnp": lambda X: jnp.linalg.pinv(X, cutoff(X))}
    return Job(shape, (draw.normal(*shape),), lsq.pinv, peers, jax_peers, 3 * gram_products(shape))


def summarize(kind, draw):
    job = lstsq(kind, "plain", draw)
    return job._replace(ours=lambda X, y: lsq.summarize(X, y).solve().coef)


JOBS = {
    **{
        f"lstsq, {kind}, {option}": partial(lstsq, kind, option)
        for kind in DESIGNS
        for option in OPTIONS
        # A wide fit leaves no degrees of freedom, and one problem has nothing to share.
        if (option != "stats" or "wide" not in kind) and (option != "shared" or "batch" in kind)
    },
    **{f"pinv, {kind}": partial(pinv, kind) for kind in DESIGNS},
    **{f"summarize, {kind}": partial(summarize, kind) for kind in ("small", "batch", "tall")},
}
