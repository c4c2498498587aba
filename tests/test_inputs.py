"""Arrays as users hold them, and the messages for wrong calls."""

import dataclasses
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import lsq_xp as lsq
from lsq_xp import Status

X = np.array([[1.0, 0], [1, 1], [1, 2], [1, 3]])
Y = np.array([1.0, 3, 5, 7])


def test_public_names():
    names = """BasisFit FitWarning FourierFit KernelFit LinearFit Plan PolynomialFit Profile
        RidgeCVFit Stats Status basis_fit calibrate fourier_fit kernel_ridge lstsq pinv plan
        polynomial_fit ridge_cv CurveFit curve_fit LawFit exponential_fit power_fit
        Summary summarize"""
    assert sorted(lsq.__all__) == sorted(names.split())
    assert [status.value for status in Status] == [0, 1, 2, 3, 4]


def unaligned(array):
    copy = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def memory_mapped(array, folder):
    np.save(folder / f"{array.ndim}.npy", array)
    return np.load(folder / f"{array.ndim}.npy", mmap_mode="r")


LAYOUTS = {
    "fortran": np.asfortranarray,
    "transposed matrices": lambda a: np.ascontiguousarray(a.mT).mT if a.ndim > 1 else a,
    "strided": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "sliced": lambda a: np.pad(a, 1)[(slice(1, -1),) * a.ndim],
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "big-endian": lambda a: a.astype(">f8"),
    "unaligned": unaligned,
    "int16": lambda a: a.astype(np.int16),
    "masked without a mask": np.ma.array,
    "memory-mapped": None,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "shape", [(21, 3), (301, 21, 9), (301, 9, 21), (30_011, 9), (700, 150)], ids=str
)
def test_any_layout_gives_the_same_answer(shape, layout, tmp_path):
    rng = np.random.default_rng(0)
    clean = [rng.integers(1, 99, size).astype(float) for size in (shape, shape[:-1], shape[:-1])]
    convert = LAYOUTS[layout] or (lambda a: memory_mapped(a, tmp_path))
    design, target = convert(clean[0]), convert(clean[1])
    weights = clean[2] if layout == "memory-mapped" else convert(clean[2])
    fit = lsq.lstsq(design, target, weights=weights, intercept=True)
    assert (type(fit.coef), fit.coef.dtype) == (np.ndarray, np.float64)
    assert_allclose(
        fit.coef, lsq.lstsq(*clean[:2], weights=clean[2], intercept=True).coef, atol=1e-13
    )
    assert_array_equal(design, clean[0])


@pytest.mark.parametrize(
    ("x_type", "y_type", "result"),
    [
        ("f2", "f2", "f4"),
        ("f4", "f4", "f4"),
        ("f4", "f8", "f8"),
        ("i8", "f4", "f8"),
        ("u1", "?", "f8"),
        ("f4", "c8", "c8"),
        ("c8", "f8", "c16"),
    ],
)
def test_precision(x_type, y_type, result):
    fit = lsq.lstsq(
        X.astype(x_type), Y.astype(y_type), weights=np.ones(4), alpha=np.float64(0), stats=True
    )
    assert fit.coef.dtype == fit.intercept.dtype == fit.stats.cov.dtype == result
    assert fit.stats.rss.dtype == fit.stats.stderr.dtype == fit.coef.real.dtype
    assert_allclose(fit.coef, [1, 0] if y_type == "?" else [1, 2], atol=1e-6)


def test_host_values_join_the_other_library(lib):
    design = lib.array(X)
    for y in Y.tolist(), Y[::-1].astype(">f8")[::-1], pd.Series(Y):
        fit = lsq.lstsq(design, y, weights=[1, 2, 3, 4], alpha=np.zeros(()))
        assert isinstance(fit.coef, type(design))
        assert fit.coef.device == design.device
        assert_allclose(lib.host(fit.coef), [1, 2])


def test_two_libraries_are_refused():
    torch, strict = pytest.importorskip("torch"), pytest.importorskip("array_api_strict")
    with pytest.raises(TypeError, match="X is from torch, y is from array_api_strict"):
        lsq.lstsq(torch.asarray(X), strict.asarray(Y))
    with pytest.raises(ValueError, match="one device"):
        lsq.lstsq(strict.asarray(X), strict.asarray(Y, device=strict.Device("device1")))


def test_a_device_without_double_precision():
    strict = pytest.importorskip("array_api_strict")
    device = strict.Device("no_float64")
    fit = lsq.lstsq(strict.asarray(X, dtype=strict.float32, device=device), Y, stats=True)
    assert (fit.coef.dtype, fit.coef.device) == (strict.float32, device)


def test_pandas_columns_of_mixed_and_nullable_types():
    frame = pd.DataFrame({"one": [True] * 4, "x": pd.array([0, 1, None, 3], "Int64")})
    assert_allclose(lsq.lstsq(frame, pd.Series(Y, dtype="Float64"), nan_policy="omit").coef, [1, 2])


@pytest.mark.parametrize("policy", ["propagate", "omit", "raise"])
def test_masked_entries_are_missing_under_any_policy(lib, policy):
    y = np.ma.masked_greater(np.stack([Y, -Y], axis=1) + 1e9 * np.eye(4, 2), 1e6)
    fit = lsq.lstsq(lib.array(X), y, nan_policy=policy)
    assert_allclose(lib.host(fit.coef), [[1, -1], [2, -2]])
    design = np.ma.masked_invalid(np.where(X == 2, np.nan, X))
    weights = np.ma.masked_less([-1, 1, 1, 1], 0)
    fit = lsq.lstsq(design, lib.array(Y + [9, 0, 9, 0]), weights=weights, nan_policy=policy)  # noqa: RUF005
    assert_allclose(lib.host(fit.coef), [1, 2])
    assert_allclose(lib.host(fit.predict(design)), [1, 3, np.nan, 7])


def test_a_mask_does_not_excuse_other_nan():
    y = [np.ma.masked_equal([1, 3, 0, 7], 0), np.ma.masked_equal([1, np.nan, 0, 7], 0)]
    with pytest.warns(lsq.FitWarning):
        assert_array_equal(lsq.lstsq(X[None], y).status, [Status.OK, Status.INVALID_DATA])


WRONG = [
    (ValueError, r"X must have shape \(\.\.\., N, M\), got \(4,\)\. Write X\[:, None\]", {"X": Y}),
    (ValueError, r"y has shape \(3,\).*\(4,\), for one target.*\(4, K\)", {"y": Y[:3]}),
    (ValueError, r"pass X\[None\]", {"y": np.ones((7, 4))}),
    (ValueError, r"y has shape \(5, 4\)", {"X": np.ones((3, 5, 4, 2)), "y": np.ones((5, 4))}),
    (ValueError, r"y has shape \(\)", {"y": 1.0}),
    (TypeError, "y must be an array", {"y": None}),
    (ValueError, r"X has \(3,\), y has \(2,\)", {"X": np.ones((3, 4, 2)), "y": np.ones((2, 4))}),
    (
        ValueError,
        r"weights must have shape \(\.\.\., 4\).*got \(4, 1\)",
        {"weights": np.ones((4, 1))},
    ),
    (ValueError, "weights must be zero or more, got -2", {"weights": np.array([1, 1, -2, 1])}),
    (
        ValueError,
        "weights must be zero or more",
        {"weights": [-1, 1, 1, 1], "y": [np.nan, 1, 2, 3], "nan_policy": "omit"},
    ),
    (
        ValueError,
        "weights must be zero or more",
        {"X": np.tile(X, (300, 1, 1)), "weights": [1, 1, -1e-9, 1]},
    ),
    (TypeError, "weights must be real", {"weights": Y * 1j}),
    (ValueError, "alpha must be finite and zero or more, got -1", {"alpha": -1}),
    (ValueError, "alpha must be finite and zero or more, got -0.001", {"alpha": [1, -1e-3]}),
    (ValueError, "alpha must be finite and zero or more", {"alpha": np.r_[np.ones(300), -1e-3]}),
    (ValueError, "alpha must be finite", {"alpha": np.inf}),
    (ValueError, "alpha must be finite", {"alpha": [np.nan]}),
    (TypeError, "alpha must be a number", {"alpha": None}),
    (
        ValueError,
        "nan_policy must be one of 'propagate', 'omit', 'raise', got 'drop'",
        {"nan_policy": "drop"},
    ),
    (ValueError, "method must be one of", {"method": "qr"}),
    (ValueError, "rcond must be", {"rcond": -1}),
    (TypeError, "intercept must be True or False", {"intercept": "no"}),
    (ValueError, "NaN or infinity in y", {"y": Y * np.nan, "nan_policy": "raise"}),
    (TypeError, "X is a sparse matrix", {"X": scipy.sparse.csr_array(X)}),
    (TypeError, "X must hold numbers", {"X": X.astype(str)}),
    (TypeError, "X must hold.*column 'a'.*text", {"X": pd.DataFrame({"a": list("1234"), "b": Y})}),
    (TypeError, "X cannot be read as a rectangular", {"X": [[1, 2], [3]]}),
    (
        TypeError,
        "X must hold numbers.*dates",
        {"X": np.array([[np.datetime64("2020"), 1.0]] * 4, object)},
    ),
    (TypeError, "X holds dates", {"X": X.astype("datetime64[s]")}),
    (
        ValueError,
        r"10,000,000 x 10,000,000 Gram matrix of 800,000\.0 GB.*method='auto'",
        {"X": np.broadcast_to(1.0, (10**7, 2)), "y": np.broadcast_to(1.0, 10**7), "method": "dual"},
    ),
    (
        ValueError,
        "stats=True needs a 1,000,000 x 1,000,000 covariance",
        {"X": np.broadcast_to(1.0, (4, 10**6)), "stats": True},
    ),
]


@pytest.mark.parametrize(("kind", "message", "call"), WRONG, ids=[row[1][:30] for row in WRONG])
def test_a_wrong_call_names_its_cause(kind, message, call):
    with pytest.raises(kind, match=message):
        lsq.lstsq(**{"X": X, "y": Y, **call})


def test_negative_values_are_seen_in_every_library(lib):
    with pytest.raises(ValueError, match="weights must be zero or more"):
        lsq.lstsq(lib.array(X), lib.array(Y), weights=lib.array(Y - 2))
    with pytest.raises(ValueError, match="alpha must be finite and zero or more"):
        lsq.lstsq(lib.array(X), lib.array(Y), alpha=lib.array(np.array(-1e-3)))


def test_predict_checks_the_columns():
    with pytest.raises(ValueError, match=r"the 2 columns that were fitted, got shape \(4, 1\)"):
        lsq.lstsq(X, Y).predict(X[:, :1])


def test_one_warning_counts_the_failures(lib):
    weights = np.array([[1.0, 1, 1, 1], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0]])
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit = lsq.lstsq(lib.array(X), lib.array(Y), weights=lib.array(weights))
    (warning,) = caught
    assert (warning.category, warning.filename) == (lsq.FitWarning, __file__)
    for part in "3 of 4 fits are not OK", "2 RANK_DEFICIENT", "1 NO_DATA", "set alpha":
        assert part in str(warning.message)
    assert_array_equal(lib.host(fit.ok), [True, False, False, False])
    assert "<1 OK, 2 RANK_DEFICIENT, 1 NO_DATA>" in repr(fit)


def test_a_result_is_frozen_picklable_and_brief(lib):
    fit = lsq.lstsq(lib.array(X), lib.array(Y + X[:, 1] ** 2), stats=True)
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.coef = None
    assert "coef=[" in repr(fit)
    assert "status=OK" in repr(fit)
    assert len(repr(fit)) < 400
    copy = pickle.loads(pickle.dumps(fit))
    assert_array_equal(lib.host(copy.stats.cov), lib.host(fit.stats.cov))
    assert_array_equal(lib.host(copy.predict(X)), lib.host(fit.predict(X)))
