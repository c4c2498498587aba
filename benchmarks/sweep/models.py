"""Jobs for `ridge_cv`, `kernel_ridge`, predictions, the estimators and Dask."""

from functools import partial

import dask.array as da
import numpy as np
import xarray
from sklearn import kernel_approximation, kernel_ridge, linear_model

import lsq_xp as lsq
from benchmarks.sweep.job import Job
from benchmarks.workloads import gram_products
from lsq_xp import sklearn as estimators

LOOPED = 20


def regression(draw, shape, targets=()):
    X = draw.normal(*shape)
    signal = X @ draw.normal(shape[-1], *targets) / shape[-1] ** 0.5
    return X, signal + draw.normal(*signal.shape)


def each(fit, X, y):
    return fit(X, y) if X.ndim == 2 else np.array(list(map(fit, X[:LOOPED], y[:LOOPED])))


def looped(shape):
    return min(LOOPED / shape[0], 1) if len(shape) == 3 else 1


def ridge_cv(kind, option, draw):
    draw.scale /= 4 if kind == "batch" else 1
    shape, alphas = draw.design(kind), np.geomspace(1e-2, 1e3, draw.between(3, 20))
    targets = (draw.between(4, 40),) * (option == "targets")
    keywords = {"5-fold": {"cv": 5}, "targets": {"alpha_per_target": True}}.get(option, {})
    shape = (max(shape[0], 10), shape[1]) if len(shape) == 2 else shape
    peer = partial(
        linear_model.RidgeCV, alphas, scoring="neg_mean_squared_error" if "cv" in keywords else None
    )
    return Job(
        (*shape, *targets),
        regression(draw, shape, targets),
        lambda X, y: lsq.ridge_cv(X, y, alphas, intercept=True, **keywords).coef,
        {"sklearn": partial(each, lambda X, y: peer(**keywords).fit(X, y).coef_.T)},
        products=3 * gram_products(shape),
        share=looped(shape),
        tolerance=0.3 / np.finfo(draw.dtype).eps,  # a near tie may go either way
    )


def kernels(kind, kernel, draw):
    rows = {"small": (30, 300), "batch": (20, 80), "large": (1_500, 3_500)}[kind]
    rows, columns = draw.between(*rows), draw.between(3, 30)
    shape = (draw.rest(rows, rows), rows, columns) if kind == "batch" else (rows, columns)
    return Job(
        shape,
        regression(draw, shape),
        lambda X, y: lsq.kernel_ridge(X, y, kernel=kernel, intercept=False).dual_coef,
        {
            "sklearn": partial(
                each, lambda X, y: kernel_ridge.KernelRidge(kernel=kernel).fit(X, y).dual_coef_
            )
        },
        products=np.prod(shape[:-1]) * rows**2 / 6 * (kernel in ("rbf", "laplacian")),
        share=looped(shape),
        tolerance=1e5,
    )


def on_centres(draw):
    count = draw.between(100, 600)
    shape = draw.rest(count, elements=(1e7, 2e7)), draw.between(3, 30)

    def ours(X, y):
        return lsq.kernel_ridge(X, y, centers=X[:count]).predict(X[:99])

    def peer(X, y):
        features = kernel_approximation.Nystroem(n_components=count).fit(X[:count]).transform(X)
        return linear_model.Ridge().fit(features, y).predict(features[:99])

    products, tolerance = gram_products((shape[0], count)), 0.03 / np.finfo(draw.dtype).eps
    arrays = regression(draw, shape)
    return Job((*shape, count), arrays, ours, {"sklearn": peer}, None, products, 1, tolerance)


def predict_kernel(draw):
    X, y = regression(draw, (draw.between(500, 2_000), draw.between(3, 30)))
    fit, peer = lsq.kernel_ridge(X, y, intercept=False), kernel_ridge.KernelRidge(kernel="rbf")
    new = draw.normal(draw.rest(len(X), elements=(1e7, 2e7)), X.shape[1])
    peers = {"sklearn": peer.fit(X, y).predict}
    return Job((*new.shape, len(X)), (new,), fit.predict, peers, tolerance=1e5)


def predict_polynomial(draw):
    shape, degree = draw.series("batch"), draw.between(1, 5)
    x = np.linspace(-1, 1, shape[1], dtype=draw.dtype)
    fit = lsq.polynomial_fit(x, draw.normal(*shape), degree)
    peers = {"numpy": lambda x: np.polynomial.polynomial.polyval(x, fit.coef.T)}
    return Job((*shape, degree), (x,), fit.predict, peers)


def estimator(name, kind, draw):
    shape = draw.design(kind)
    shape = (min(shape[0], 3_000), shape[1]) if name == "KernelRidge" else shape

    def fit(module, X, y):
        model = getattr(module, name)().fit(X, y)
        return model.dual_coef_ if name == "KernelRidge" else model.coef_

    peer = partial(fit, kernel_ridge if name == "KernelRidge" else linear_model)
    arrays, products = regression(draw, shape), gram_products(shape)
    return Job(shape, arrays, partial(fit, estimators), {"sklearn": peer}, None, products, 1, 1e5)


def chunked(*arrays):
    return [da.from_array(a, (-(-len(a) // 16), *a.shape[1:]), name=False) for a in arrays]


def dask_rows(draw):
    draw.scale *= 4
    shape = draw.design("tall")
    return Job(
        shape,
        regression(draw, shape),
        lambda *arrays: lsq.lstsq(*chunked(*arrays)).coef.compute(),
        {"dask": lambda *arrays: da.linalg.lstsq(*chunked(*arrays))[0].compute()},
        products=gram_products(shape),
    )


def dask_series(draw):
    shape = draw.series("batch")
    arrays = np.linspace(-1, 1, shape[1], dtype=draw.dtype), draw.gappy(draw.normal(*shape))

    def ours(x, y):
        return lsq.polynomial_fit(x, *chunked(y), 2, nan_policy="omit").coef.compute()

    def peer(x, y):
        cube = xarray.DataArray(*chunked(y), {"x": x}, ("series", "x"))
        return cube.polyfit("x", 2).polyfit_coefficients.values[::-1].T

    return Job(shape, arrays, ours, {"xarray": peer})


JOBS = {
    **{
        f"ridge_cv, {kind}, {option}": partial(ridge_cv, kind, option)
        for kind in ("small", "batch", "tall", "wide", "square")
        for option in ("leave-one-out", "5-fold", "targets")
    },
    **{
        f"kernel_ridge, {kind}, {kernel}": partial(kernels, kind, kernel)
        for kind in ("small", "batch", "large")
        for kernel in ("rbf", "laplacian", "polynomial", "linear")
    },
    "kernel_ridge, large, centers": on_centres,
    "predict, kernel": predict_kernel,
    "predict, polynomials": predict_polynomial,
}
# These are interfaces of their own, and run on NumPy arrays alone.
NUMPY_JOBS = {
    **{
        f"{name}, {kind}": partial(estimator, name, kind)
        for name in estimators.__all__
        for kind in ("small", "tall", "wide", "square")
    },
    "Dask, tall": dask_rows,
    "Dask, batch, gaps": dask_series,
}
