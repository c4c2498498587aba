"""The estimators, under scikit-learn's own checks and beside its own."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import kernel_ridge, linear_model
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from lsq_xp import sklearn as ours

ALPHAS = np.logspace(-2, 3, 12)


def data(rows=60, columns=5, targets=()):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns)) + 1
    y = X @ rng.normal(size=(columns, *targets)) + 3 * rng.normal(size=(rows, *targets))
    return X, y, rng.uniform(0.5, 2, rows)


@parametrize_with_checks(
    [getattr(ours, name)() for name in ours.__all__] + [ours.KernelRidge(kernel="rbf")]
)
def test_scikit_learns_checks(estimator, check):
    assert check(estimator) is None


@pytest.mark.parametrize("targets", [(), (1,), (3,)], ids=str)
@pytest.mark.parametrize("shape", [(60, 5), (20, 45)], ids=str)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LinearRegression", {}), ("LinearRegression", {"fit_intercept": False}), ("Ridge", {}),
        ("Ridge", {"alpha": "each"}), ("RidgeCV", {"alphas": ALPHAS}),
        ("RidgeCV", {"alphas": ALPHAS, "alpha_per_target": True}),
        ("RidgeCV", {"alphas": ALPHAS, "cv": 4}),
        ("RidgeCV", {"alphas": ALPHAS, "cv": TimeSeriesSplit(3)}),
        ("KernelRidge", {}), ("KernelRidge", {"kernel": "rbf", "alpha": "each"}),
        ("KernelRidge", {"kernel": lambda a, b, c: (a @ b + c) ** 2, "kernel_params": {"c": 2}}),
    ],
)  # fmt: skip
def test_changing_the_import_changes_nothing(name, options, shape, targets):
    X, y, weights = data(*shape, targets)
    if options.get("alpha") == "each":
        options = options | {"alpha": 1.0 + np.arange(*targets or [1])}
    module = kernel_ridge if name == "KernelRidge" else linear_model
    own, other = (
        getattr(m, name)(**options).fit(X, y, sample_weight=weights) for m in (ours, module)
    )
    assert_allclose(own.predict(X + 0.1), other.predict(X + 0.1), atol=1e-8, strict=True)
    for attribute in "coef_", "intercept_", "dual_coef_", "alpha_", "best_score_", "rank_":
        if hasattr(other, attribute):
            assert_allclose(getattr(own, attribute), getattr(other, attribute), atol=1e-8)
            assert np.shape(getattr(own, attribute)) == np.shape(getattr(other, attribute))


def test_a_search_over_a_pipeline_and_column_names():
    X, y, _ = data()
    frame = pd.DataFrame(X, columns=list("abcde"))
    found = [
        GridSearchCV(make_pipeline(StandardScaler(), module.Ridge()), {"ridge__alpha": ALPHAS}).fit(
            frame, y
        )
        for module in (ours, linear_model)
    ]
    assert_allclose(*(search.cv_results_["mean_test_score"] for search in found))
    with pytest.raises(ValueError, match="feature names"):
        ours.Ridge().fit(frame, y).predict(frame[list("bacde")])


@pytest.mark.parametrize("kind", [ours.LinearRegression, ours.Ridge])
def test_partial_fit_is_exact_and_survives_a_bad_chunk(kind):
    (X, y, weights), model = data(targets=(2,)), kind()
    for rows in np.split(np.arange(60), [2, 3, 30]):
        model.partial_fit(X[rows], y[rows], weights[rows])
        with pytest.raises(ValueError, match="NaN"):
            model.partial_fit(X * np.nan, y)
    assert_allclose(model.predict(X), kind().fit(X, y, weights).predict(X))


@pytest.mark.parametrize("name", [*ours.__all__, "folds"])
def test_device_arrays_stay_where_they_are(lib, name):
    X, y, _ = data()
    model = ours.RidgeCV(cv=3) if name == "folds" else getattr(ours, name)()
    right, own = model.fit(X, y).predict(X), lib.array(X)
    fitted = model.fit(own, lib.array(y)).predict(own)
    assert (type(fitted), fitted.device) == (type(own), own.device)
    assert_allclose(lib.host(fitted), right)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (ours.Ridge(positive=True), "positive"), (ours.Ridge(solver="sag"), "solver"),
        (ours.RidgeCV(scoring="r2"), "scoring"), (ours.KernelRidge(kernel="chi2"), "kernel"),
    ],
)  # fmt: skip
def test_an_unsupported_option_is_refused_by_name(model, name):
    with pytest.raises(ValueError, match=name):
        model.fit(*data())


def test_masks_are_refused_and_alphas_are_read_by_position():
    X, y, _ = data()
    with pytest.raises(ValueError, match="y has masked entries"):
        ours.Ridge().fit(X, np.ma.masked_less(y, 0))
    assert ours.RidgeCV(pd.Series([1.0, 1e9], index=[1, 0]), cv=3).fit(X, y).alpha_ == 1
