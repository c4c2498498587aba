"""NIST's certified linear regressions."""

import json

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

from lsq_xp import Status

NAMES = [
    "Norris",
    "Pontius",
    "NoInt1",
    "NoInt2",
    "Filip",
    "Longley",
    *(f"Wampler{i}" for i in range(1, 6)),
]


def digits(found, certified):
    return -np.log10(max(np.max(np.abs(found / np.asarray(certified) - 1)), 1e-15))


def read(shared, name):
    case = json.loads((shared / "nist" / "linear.json").read_text())[name]
    x, y = np.array(case["x"], float), np.array(case["y"], float)
    features = x if case["degree"] is None else x ** np.arange(1, case["degree"] + 1)
    X = np.column_stack([np.ones(len(y)), features]) if case["intercept"] else features
    peer = digits(scipy.linalg.lstsq(X, y, lapack_driver="gelsy")[0], case["certified"])
    return case, X, y, peer


@pytest.mark.parametrize("name", NAMES)
def test_coefficients_and_statistics(lib, shared, name):
    case, X, y, peer = read(shared, name)
    fit = lib.lstsq(X, y, stats=True)
    assert fit.status == Status.OK
    assert digits(fit.coef, case["certified"]) >= peer - 1
    # Filip's float64 Vandermonde matrix holds under eight digits. Two Wampler fits are exact.
    rtol, noise = 1e-6 if name == "Filip" else 1e-8, 1e-14 * np.abs(y).max()
    assert_allclose(
        fit.stats.stderr, case["certified_sd"], rtol=rtol, atol=noise * (case["rss"] == 0)
    )
    assert_allclose(fit.stats.sigma, case["residual_sd"], rtol=rtol, atol=noise)
    assert_allclose(fit.stats.r2, case["r_squared"], rtol=rtol)


@pytest.mark.parametrize("copies", [None, 300], ids=["alone", "fused"])
@pytest.mark.parametrize("separate", [False, True], ids=["ones", "intercept"])
@pytest.mark.parametrize("name", NAMES)
def test_every_numpy_path(numpy, shared, name, separate, copies):
    case, X, y, peer = read(shared, name)
    separate &= case["intercept"]
    X = X[:, 1:] if separate else X
    fit = numpy.lstsq(np.tile(X, (copies, 1, 1)) if copies else X, y, intercept=separate)
    found = np.concatenate([fit.intercept[..., None], fit.coef], axis=-1) if separate else fit.coef
    print(f"{name}: {digits(found, case['certified']):.1f} digits, gelsy {peer:.1f}")
    assert digits(found, case["certified"]) >= peer - 1
