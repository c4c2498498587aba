"""Exact answers from mpmath, the accuracy contract, and problems of a chosen difficulty."""

import mpmath
import numpy as np


def _exact(array):
    return mpmath.matrix([[mpmath.mpmathify(v) for v in row] for row in np.asarray(array).tolist()])


def _rounded(matrix):
    values = np.array(matrix.tolist(), complex)
    return values if values.imag.any() else values.real


def excess(X, y, coef, level=0.0, *, alpha=0.0, weights=None, intercept=False):
    """The error of a solution over the contract's bound. It is at most 1 if the contract holds."""
    rows, columns = X.shape
    eps = float(np.finfo(coef.dtype).eps)
    weights = np.ones(rows) if weights is None else weights
    kept = weights != 0
    with mpmath.workdps(100):
        roots = mpmath.diag([mpmath.sqrt(float(w)) for w in weights[kept]])
        A, b = roots * _exact(X[kept]), roots * _exact(y[kept, None])
        ones = roots * mpmath.ones(A.rows, 1)
        found = _exact(coef[:, None])
        penalty = mpmath.sqrt(float(alpha))
        if rows >= columns:
            return _tall_excess(A, b, ones if intercept else None, penalty, found, level) / eps
        return _wide_excess(A, b, ones if intercept else None, penalty, found) / eps


def _beside(left, right):
    return mpmath.matrix([a + b for a, b in zip(left.tolist(), right.tolist(), strict=True)])


def _tall_excess(A, b, ones, penalty, found, level):
    columns = A.cols
    if ones is not None:
        A, found = _beside(A, ones), _beside(found.T, _exact([[level]])).T
    if penalty:
        A = _beside(A.T, (penalty * mpmath.eye(A.cols))[:, :columns]).T
        b = _beside(b.T, mpmath.zeros(1, columns)).T
    norms = [mpmath.norm(A[:, j]) for j in range(A.cols)]
    A = A * mpmath.diag([1 / n for n in norms])
    exact = mpmath.lu_solve(A.H * A, A.H * b)
    values = np.linalg.svd(_rounded(A), compute_uv=False)
    k = values[0] / values[-1]
    bound = k * mpmath.norm(exact) + k**2 * mpmath.norm(b - A * exact) / values[0]
    return float(mpmath.norm(mpmath.diag(norms) * found - exact) / (30 * bound))


def _wide_excess(A, b, ones, penalty, found):
    columns = A.cols
    if penalty:
        A = _beside(A, penalty * mpmath.eye(A.rows))
    whole = A if ones is None else _beside(A, ones)
    scale = mpmath.diag([1 / mpmath.norm(whole[i, :]) for i in range(A.rows)])
    A, b = scale * A, scale * b
    dual = mpmath.lu_solve(A * A.H + (0 if ones is None else scale * ones * (scale * ones).H), b)
    if ones is not None:  # a free intercept makes the dual orthogonal to its column
        u = scale * ones
        free = mpmath.lu_solve(A * A.H + u * u.H, u)
        dual -= free * ((u.H * dual)[0] / (u.H * free)[0])
    exact = A.H * dual
    values = np.linalg.svd(_rounded(scale * whole), compute_uv=False)
    bound = values[0] / values[-1] * mpmath.norm(exact)
    return float(mpmath.norm(found - exact[:columns, :]) / (30 * bound))


def gaussian(rng, shape, is_complex=False):
    return (
        rng.normal(size=shape) + 1j * rng.normal(size=shape)
        if is_complex
        else rng.normal(size=shape)
    )


def design(rng, rows, columns, k, kind="geometric", is_complex=False):
    """A matrix of condition number near `k`, with singular values spread as `kind` says."""
    short, long = sorted((rows, columns))
    left = np.linalg.qr(gaussian(rng, (long, short), is_complex))[0]
    if kind == "kahan":  # no pivot of its Gram matrix is small
        cosine = min(k ** (1 / max(short - 1, 1)) - 1, 0.9)
        core = np.eye(short) - cosine * np.triu(np.ones((short, short)), 1)
        core *= (1 - cosine**2) ** (np.arange(short)[:, None] / 2)
    else:
        values = np.geomspace(1, 1 / k, short)
        if kind == "one small":
            values[:-1] = 1
        elif kind == "one large":
            values[1:] = 1 / k
        core = values[:, None] * np.linalg.qr(gaussian(rng, (short, short), is_complex))[0]
    return left @ core if rows >= columns else (left @ core).T


def target(rng, X, residual):
    """A y whose part outside the columns of X is `residual` times its part inside."""
    is_complex = np.iscomplexobj(X)
    inside = X @ gaussian(rng, X.shape[1], is_complex)
    noise, basis = gaussian(rng, len(X), is_complex), np.linalg.qr(X)[0]
    outside = (noise - basis @ (basis.conj().T @ noise)) / np.sqrt(len(X))
    return inside + residual * np.linalg.norm(inside) * outside


def reference(X, y, *, alpha=0.0, weights=None, intercept=False):
    """Coefficients and intercept of one well-conditioned problem, by NumPy's SVD."""
    weights = np.ones(len(X)) if weights is None else weights
    X, y, weights = X[weights != 0], y[weights != 0], weights[weights != 0]
    x_mean, y_mean = (np.average(a, 0, weights) if intercept else 0 * a[0] for a in (X, y))
    A = np.vstack([(X - x_mean) * np.sqrt(weights)[:, None], np.sqrt(alpha) * np.eye(X.shape[1])])
    b = np.concatenate([(y - y_mean) * np.sqrt(weights), np.zeros(X.shape[1])])
    coef = np.linalg.lstsq(A, b, rcond=1e-11)[0]
    return coef, y_mean - x_mean @ coef
