"""The fits built on the core, under `jit`, `vmap` and differentiation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lsq_xp as lsq
from tests.conftest import needs

pytestmark = pytest.mark.filterwarnings("ignore::lsq_xp.FitWarning")
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(12, 2)), RNG.normal(size=(2, 12))
GAPS = np.where(np.arange(12) < [[11], [2]], 0, np.nan)  # the second series has too few points
LONE = np.stack([np.ones(12), np.arange(12) == 3], axis=-1)  # a row with a leverage of one

# Each is a function of X, y and a scalar. `array` makes a constant in their library.
FITS = {
    "polynomial": lambda X, y, s, array: (
        lsq.polynomial_fit(s * X[:, 0], y + array(GAPS), 2, nan_policy="omit").coef
    ),
    "fourier": lambda X, y, s, _: lsq.fourier_fit(X[:, 0], y, 1, period=3 * s).predict(X[:, 1]),
    "basis": lambda X, y, s, _: (
        lsq.basis_fit([lambda x: 1, lambda x: x * x + s * x], X[:, 0], y).coef
    ),
    "leave-one-out": lambda X, y, s, array: (
        lsq.ridge_cv(
            X * array(LONE), y[0], s * array(np.array([0, 0.5, 9])), intercept=True
        ).cv_error
    ),
    "folds": lambda X, y, s, _: (
        lsq.ridge_cv(X.T * s, y[:, :1], [0.1, 1], cv=[0, 1]).cv_error
        + lsq.ridge_cv(X, y[0], [0.1, 1], cv=3).cv_error[:, None]
    ),
    "kernel": lambda X, y, s, _: lsq.kernel_ridge(X, y[0], gamma=s, alpha=s).predict(X / 2),
    "curve": lambda X, y, s, _: (
        lsq.curve_fit(
            lambda x, a, b: a / (s + (x - b) ** 2),
            X[:, 0],
            3 / (1 + X[:, 0] ** 2) + y / 9,
            [2, 0],
            bounds=([0, -1], [9, 1]),
            stats=True,
        ).stats.stderr
    ),
    "law": lambda X, y, s, _: (
        lsq.exponential_fit(s * X[:, 0], 3 ** X[:, 0] + y / 9, offset=True).params
    ),
    "centres": lambda X, y, s, _: lsq.kernel_ridge(X, y[0], gamma=s, centers=4).predict(X / 2),
}


def slopes(fit):
    """The sum of the sines of a result, and its slope along each argument, by differences."""
    point, directions = (X, Y, np.array(0.8)), (X[::-1] / 3, Y[::-1] / 3, np.array(1.0))

    def loss(index, step):
        moved = [
            a + step * (i == index) * d
            for i, (a, d) in enumerate(zip(point, directions, strict=True))
        ]
        return np.sin(fit(*moved, np.asarray)).sum()

    return (
        point,
        directions,
        loss(0, 0),
        [(loss(i, 1e-6) - loss(i, -1e-6)) / 2e-6 for i in range(3)],
    )


@pytest.mark.parametrize("name", FITS)
def test_jax_jit_and_grad(name):
    jax = needs("jax")
    point, directions, value, right = slopes(FITS[name])
    with jax.enable_x64(True):
        loss = jax.value_and_grad(
            lambda *a: jax.numpy.sin(FITS[name](*a, np.asarray)).sum(), (0, 1, 2)
        )
        found, gradients = jax.jit(loss)(*point)
    assert_allclose(found, value, rtol=1e-8)
    assert_allclose(list(map(np.vdot, gradients, directions)), right, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("name", ["polynomial", "leave-one-out", "kernel", "curve"])
def test_jax_vmap(name):
    jax = needs("jax")
    scales = np.array([0.8, 1.3])
    with jax.enable_x64(True):
        found = jax.vmap(lambda y, s: FITS[name](X, y, s, np.asarray))(np.stack([Y, -Y]), scales)
    assert_allclose(found[1], FITS[name](X, -Y, 1.3, np.asarray), rtol=1e-7)


@pytest.mark.parametrize("name", FITS)
def test_torch_backward(name):
    torch = needs("torch")
    point, directions, value, right = slopes(FITS[name])
    tensors = [torch.tensor(a, requires_grad=True) for a in point]
    loss = FITS[name](*tensors, torch.tensor).sin().sum()
    gradients = [g.numpy() for g in torch.autograd.grad(loss, tensors)]
    assert_allclose(loss.item(), value, rtol=1e-8)
    assert_allclose(list(map(np.vdot, gradients, directions)), right, rtol=1e-5, atol=1e-7)


def test_jax_notices_a_change_in_what_a_function_closes_over():
    jnp, scale = needs("jax.numpy"), np.ones(2, np.float32)

    def kernel(a, b):
        return (a * scale) @ b.T

    for factor in 1, 5:
        scale = np.full(2, factor, np.float32)
        fit = lsq.kernel_ridge(jnp.asarray(X), Y[0], kernel=kernel)
        assert_allclose(
            fit.dual_coef, lsq.kernel_ridge(X, Y[0], kernel=kernel).dual_coef, atol=1e-4
        )


def test_second_derivatives_of_an_optimum():
    torch = needs("torch")
    x = torch.linspace(0, 1, 6, dtype=torch.float64)
    y = (2 / (1 + x) + torch.tensor(Y[0, :6]) / 20).requires_grad_()

    def params(y):
        return lsq.curve_fit(lambda x, a, b: a / (1 + b * x), x, y, [1, 1], tol=1e-12).params

    assert torch.autograd.gradgradcheck(params, y, eps=1e-4, fast_mode=True)


def test_jax_does_not_deadlock_on_independent_factorisations():
    jnp, rng = needs("jax.numpy"), np.random.default_rng(0)
    X, y = rng.normal(size=(4, 9000, 70)), rng.normal(size=(4, 9000, 90))
    alphas = [1e-9, 1e-8, 1, 10, 1e7, 1e8]  # three groups, each with its own eigenvectors
    found = lsq.ridge_cv(jnp.asarray(X), jnp.asarray(y), alphas).cv_error
    assert_allclose(found, lsq.ridge_cv(X, y, alphas).cv_error, rtol=1e-4)
