"""`lstsq` with PyTorch's autograd, precision settings and devices."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lsq_xp as lsq
from lsq_xp._fused import batch_driver
from tests.backends import derivatives
from tests.conftest import needs

torch = needs("torch")

# PyTorch's forward mode loads its own rules through a deprecated interface.
SIDES = pytest.mark.parametrize("shape", [(9, 3), (3, 9)], ids=["tall", "wide"])


def data(*shape, dtype=torch.float64):
    rng = np.random.default_rng(0)
    return (torch.asarray(rng.normal(size=size), dtype=dtype) for size in (shape, shape[:-1]))


@pytest.mark.parametrize("kind", derivatives.KINDS)
@pytest.mark.parametrize("side", derivatives.SHAPES)
def test_gradcheck_and_gradgradcheck(side, kind):
    parameters, results = derivatives.case(side, kind)
    parameters = [torch.tensor(p, requires_grad=True) for p in parameters]

    def function(*arrays):
        return torch.cat([part.flatten() for part in results(torch.asarray, *arrays)])

    torch.manual_seed(0)
    assert torch.autograd.gradcheck(function, parameters, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, parameters, fast_mode=True)


def test_the_gradient_at_repeated_singular_values():
    X, y = torch.eye(3, 2, requires_grad=True), torch.tensor([1.0, 2, 3], requires_grad=True)
    lsq.lstsq(X, y).coef.sum().backward()
    assert_allclose(X.grad, [[-1, -2], [-1, -2], [3, 3]], atol=1e-6)
    assert_allclose(y.grad, [1, 1, 0], atol=1e-6)


@SIDES
@pytest.mark.parametrize("intercept", [False, True])
def test_a_large_batch_takes_the_kernel_without_a_copy(shape, intercept):
    X, y = (a.requires_grad_() for a in data(20_000, *shape))

    def gradients(count):
        fit = lsq.lstsq(X[:count], y[:count], alpha=0.1, intercept=intercept, stats=True)
        return torch.autograd.grad(fit.coef[:9].sin().sum() + fit.stats.stderr[:9].sum(), (X, y))

    with mock.patch.object(batch_driver, "solve", wraps=batch_driver.solve) as kernel:
        portable, fused = gradients(9), gradients(20_000)
    (call,) = kernel.call_args_list
    assert call.args[1].X.ctypes.data == X.data_ptr()
    for found, right in zip(fused, portable, strict=True):
        assert_allclose(found, right, atol=1e-11)


@SIDES
@pytest.mark.parametrize("stats", [False, True])
def test_a_failed_problem_leaves_shared_gradients_alone(shape, stats):
    X, y = data(4, *shape)
    X[2, 0, 0], y[3, 1] = np.nan, np.inf

    def gradient(count):
        shared = torch.tensor([0.1, 0.2, 0.5], dtype=X.dtype, requires_grad=True)
        fit = lsq.lstsq(
            X[:count] + shared[0],
            y[:count] + shared[1],
            alpha=shared[2],
            intercept=stats,
            stats=stats,
        )
        return torch.autograd.grad(
            ((fit.stats.stderr if stats else fit.coef)[:2] ** 2).sum(), shared
        )[0]

    with pytest.warns(lsq.FitWarning):
        found = gradient(4)
    assert_allclose(found, gradient(2), atol=1e-13)


def test_torch_func_transforms():
    X, y = data(5, 8, 3)

    def ours(X, y):
        return lsq.lstsq(X, y, alpha=0.1).coef.sin().sum()

    def bare(X, y):
        return (
            torch.linalg.solve(X.mT @ X + 0.1 * torch.eye(3, dtype=X.dtype), X.mT @ y).sin().sum()
        )

    for transform in torch.func.vmap, lambda f: torch.func.vmap(torch.func.grad(f)):
        assert_allclose(transform(ours)(X, y), transform(bare)(X, y), atol=1e-12)
    assert_allclose(
        torch.func.hessian(ours)(X[0], y[0]), torch.func.hessian(bare)(X[0], y[0]), atol=1e-12
    )


@pytest.mark.parametrize("setting", ["autocast", "bf16", "tf32"])
def test_reduced_precision_settings_do_not_reach_the_solver(setting):
    X, y = data(3, 600, 160, dtype=torch.float32)

    def results():
        y_ = y.clone().requires_grad_()
        fit = lsq.lstsq(X, y_, alpha=1.0, stats=True)
        predicted = fit.predict(X)
        return [
            a.detach()
            for a in (predicted, fit.stats.cov, *torch.autograd.grad(predicted.square().sum(), y_))
        ]

    right = results()
    library = torch.backends.mkldnn.matmul
    before = library.fp32_precision
    try:
        library.fp32_precision = before if setting == "autocast" else setting
        with torch.autocast("cpu", enabled=setting == "autocast"):
            found = results()
    finally:
        library.fp32_precision = before
    for a, b in zip(found, right, strict=True):
        assert a.dtype == torch.float32
        assert_allclose(a, b, atol=1e-5 * float(b.abs().max()))


@SIDES
@pytest.mark.parametrize("method", ["primal", "dual"])
def test_the_meta_device_sees_no_host_tensor_and_no_read(shape, method):
    X, y = (a.to("meta").requires_grad_() for a in data(5, *shape))
    fit = lsq.lstsq(
        X,
        y,
        alpha=[[0.0], [1.0]],
        weights=np.ones(shape[0]),
        intercept=True,
        nan_policy="omit",
        method=method,
        stats=method == "dual",
    )
    fit.predict(X).sum().backward()
    assert fit.coef.shape == (2, 5, shape[1])
    assert all(a.is_meta for a in (fit.coef, fit.status, fit.ok, X.grad, lsq.pinv(X)))
    assert "shape (2, 5)" in repr(fit)


def test_dtypes_and_views():
    X, y = torch.tensor([[1, 0], [1, 1], [1, 2]]), torch.tensor([1, 3, 5])
    for fit in lsq.lstsq(X, y), lsq.lstsq(X.bfloat16(), y.half()):
        assert fit.coef.dtype == torch.float32
        assert_allclose(fit.coef, [1, 2], rtol=1e-6)
    negated = (X.double() * -1j).expand(300, 3, 2).conj().imag  # a lazily negated view
    assert_array_equal(lsq.lstsq(negated, y.double()).coef.round(decimals=9), [[1, 2]] * 300)
    with pytest.raises(TypeError, match="sparse"):
        lsq.lstsq(X.to_sparse(), y)
