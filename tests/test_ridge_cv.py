"""`ridge_cv` against refits."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import lsq_xp as lsq
from tests import oracle
from tests.libraries import Numpy

NUMPY = Numpy()


def refitted(X, y, alphas, labels, weights=None, intercept=False):
    weights = np.ones(len(X)) if weights is None else weights
    errors = 0
    for label in set(labels[weights > 0]):
        out = (labels == label) & (weights > 0)
        fit = NUMPY.lstsq(X, y, alpha=alphas, weights=weights * ~out, intercept=intercept)
        errors += np.einsum("an...,n->a...", abs(fit.predict(X[out]) - y[out]) ** 2, weights[out])
    return errors / weights.sum()


def test_known_answer(lib):
    X, y = np.arange(4.0)[:, None], np.array([1.0, 3, 5, 8])
    fit = lib.fit(lsq.ridge_cv, X, y, [0, 1], intercept=True)
    assert_allclose(fit.cv_error, [395 / 882, 4357 / 2601], rtol=1e-12)
    assert_allclose([fit.alpha, *fit.coef, fit.intercept], [0, 2.3, 0.8])


@settings(max_examples=150)
@given(
    seed=st.integers(0, 999),
    shape=st.sampled_from([(24, 4), (13, 11), (9, 9), (8, 20), (10, 11)]),
    folds=st.sampled_from([None, 2, 5, "uneven"]),
    kind=st.sampled_from(["plain", "units", "singleton", "repeated", "offset", "complex"]),
    weighted=st.booleans(),
    intercept=st.booleans(),
)
def test_against_refits(seed, shape, folds, kind, weighted, intercept):
    rng, rows = np.random.default_rng(seed), shape[0]
    X, y = (oracle.gaussian(rng, s, kind == "complex") for s in (shape, (rows, 2)))
    if kind == "units":
        X *= np.geomspace(1e-6, 1e6, shape[1]) ** (1 if rows >= shape[1] else 0.3)
    elif kind == "singleton":
        X[:, 0] = np.arange(rows) == 3
    elif kind == "repeated":
        X[:, 1], X[1] = X[:, 0], X[0]
        X[:, 1] = X[:, 0]
    elif kind == "offset":
        X += 1e4
    weights = rng.uniform(0.2, 5, rows) * (np.arange(rows) != 5) if weighted else None
    alphas, labels = np.array([1, 0, 1e-9, 1e-3, 1e7, 30]), np.arange(rows)
    if folds == "uneven":
        labels = folds = rng.permutation(np.minimum(labels, 4) ** 2)
    elif folds:
        labels = np.sort(labels % folds)
    options = {"weights": weights, "intercept": intercept}
    fit = NUMPY.fit(lsq.ridge_cv, X, y, alphas, cv=folds, **options)
    assert_allclose(fit.cv_error, refitted(X, y, alphas, labels, **options), rtol=2e-6)
    right = NUMPY.lstsq(X, y, alpha=float(fit.alpha), **options)
    assert fit.alpha == alphas[fit.cv_error.sum(axis=1).argmin()]
    assert_allclose(fit.predict(X), right.predict(X), atol=1e-7)


@pytest.mark.parametrize(
    ("shape", "cv", "dtype"),
    [((20, 4), None, "f8"), ((20, 4), 3, "f4"), ((8, 15), None, "f4"), ((8, 15), 3, "f8")],
    ids=str,
)
def test_a_batch_with_gaps_and_an_alpha_per_target(lib, shape, cv, dtype):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2, *shape)).astype(dtype)
    X[:, :, 0] = np.arange(shape[0]) == 2
    y = (X[..., 1:4] * [0, 1, 30] + rng.normal(size=(2, shape[0], 3))).astype(dtype)
    y[0, 1, 1], y[1, 0, 0] = np.nan, np.inf
    alphas = np.array([0, 0.1, 3, 100])
    options = {"cv": cv, "alpha_per_target": True, "intercept": True, "nan_policy": "omit"}
    fit = lib.fit(lsq.ridge_cv, X, y, alphas.tolist(), **options)
    labels = np.sort(np.arange(shape[0]) % (cv or shape[0]))
    assert (fit.status[1, 0], fit.cv_error.dtype) == (lsq.Status.INVALID_DATA, dtype)
    for p, k in (0, 0), (0, 1), (1, 2):
        own = X[p].astype(float), np.nan_to_num(y[p, :, k]).astype(float)
        weights, tolerance = 1.0 - np.isnan(y[p, :, k]), 1e-9 if dtype == "f8" else 1e-3
        errors = refitted(*own, alphas, labels, weights, True)
        assert_allclose(fit.cv_error[p, :, k], errors, rtol=tolerance)
        assert_allclose(fit.alpha[p, k], alphas[errors.argmin()])
        coef, _ = oracle.reference(*own, alpha=fit.alpha[p, k], weights=weights, intercept=True)
        assert_allclose(fit.coef[p, :, k], coef, atol=tolerance)


@pytest.mark.parametrize("stats", [False, True])
def test_series_that_share_a_design_choose_alone(lib, stats):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 5))
    y = np.outer([0, 0.5, 50, 0, 9], X[:, 0]) + rng.normal(size=(5, 30))
    fit = lib.fit(lsq.ridge_cv, X[None], y, [1e-3, 5, 1e3], stats=stats)
    assert len(set(fit.alpha)) > 1
    assert_allclose(fit.coef, lsq.lstsq(X[None], y, alpha=fit.alpha).coef)


def test_bad_data_in_one_target_leaves_the_choice_to_the_others():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(20, 3)), rng.normal(size=(20, 2))
    y[4, 0] = np.nan
    with pytest.warns(lsq.FitWarning, match="1 of 2"):
        fit = lsq.ridge_cv(X, y, [0.1, 1e3])
    alone = lsq.ridge_cv(X, y[:, 1], [0.1, 1e3])
    assert_allclose([fit.alpha, *fit.coef[:, 1]], [alone.alpha, *alone.coef])
    assert lsq.ridge_cv(np.ones((0, 5, 2)), np.ones((0, 5)), [1, 2]).cv_error.shape == (0, 2)


@pytest.mark.parametrize("cv", [None, 4])
def test_many_targets_in_bounded_memory(cv):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(400, 10)), rng.standard_normal((400, 100_000), np.float32)
    tracemalloc.start()
    fit = lsq.ridge_cv(
        X.astype(y.dtype), y, [1, 100, 1e4], cv=cv, alpha_per_target=True, intercept=True
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < y.nbytes
    last = lsq.ridge_cv(X, y[:, -1], [1, 100, 1e4], cv=cv, intercept=True)
    assert_allclose(fit.cv_error[:, -1], last.cv_error, rtol=1e-4)
    assert_allclose(fit.coef[:, -1], last.coef, atol=1e-6)


def test_labels_of_any_kind():
    X, y = np.random.default_rng(0).normal(size=(2, 6, 2))
    found = [lsq.ridge_cv(X, y, [1], cv=cv).cv_error for cv in (3, list("bbaacc"))]
    assert_allclose(*found)
    assert_array_equal(*(lsq.ridge_cv(X, y, [1], cv=cv).cv_error for cv in (6, None)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alphas": []}, "alphas must be a list"),
        ({"alphas": [1, -1]}, "zero or more, got -1"),
        ({"cv": 1}, "from 2 folds"),
        ({"cv": [0, 1]}, "4 fold labels"),
        ({"cv": [0, 0, 0, 0]}, "two folds"),
    ],
)
def test_wrong_calls(options, message):
    with pytest.raises(ValueError, match=message):
        lsq.ridge_cv(np.eye(4), np.ones(4), **{"alphas": [1]} | options)


def test_a_batch_longer_than_a_device_decomposes_at_once(lib):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(17_000, 6, 2)), rng.normal(size=(17_000, 6))
    fit = lib.fit(lsq.ridge_cv, X, y, [0.1, 10])
    for i in 0, -1:
        assert_allclose(fit.cv_error[i], lsq.ridge_cv(X[i], y[i], [0.1, 10]).cv_error)
