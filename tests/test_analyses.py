"""Three analyses of real tables, held as analysts hold them, and the mistakes that they make."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.datasets import load_diabetes
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import KFold
from sklearn.preprocessing import PolynomialFeatures, scale

import lsq_xp as lsq
from lsq_xp import sklearn as estimators

FERTILITY = sm.datasets.fertility.load_pandas().data.set_index("Country Name")
RATES = FERTILITY.loc[:, "1960":]
YEARS = RATES.columns.astype(int)
CO2 = sm.datasets.co2.load_pandas().data.co2.dropna()
X, Y = load_diabetes(return_X_y=True, as_frame=True)
YEAR = pd.Timedelta(days=365.25)
line = lsq.polynomial_fit


@pytest.mark.parametrize(
    "held", [RATES, RATES.convert_dtypes(), RATES.convert_dtypes().to_numpy()], ids=type
)
def test_fertility_trends(held):
    with pytest.warns(lsq.FitWarning, match="NO_DATA"):
        fit = line(YEARS, held, 2, nan_policy="omit", stats=True)
    design = np.vander(YEARS - 1985, 3)
    for i in np.flatnonzero(RATES.count(axis=1) > 5)[::9]:
        right = sm.OLS(RATES.iloc[i], design, missing="drop").fit().get_prediction([35**2, 35, 1])
        assert_allclose(fit.predict(2020)[i], right.predicted_mean[0], rtol=1e-9)
        assert_allclose(fit.predict_stderr(2020)[i], right.se_mean[0], rtol=1e-9)


@pytest.mark.parametrize("dates", [CO2.index, CO2.index.date, list(CO2.index)], ids=type)
def test_co2_seasons(dates):
    def basis(seconds):
        t = seconds / YEAR.total_seconds()
        return np.stack([t**0, t, t**2, np.cos(2 * np.pi * t), np.sin(2 * np.pi * t)], axis=-1)

    fit = lsq.basis_fit(basis, dates, CO2, stats=True)
    right = sm.OLS(CO2, basis((CO2.index - pd.Timestamp(0)).total_seconds().to_numpy())).fit()
    assert_allclose(fit.stats.stderr, right.bse)
    assert_allclose(fit.predict(dates), right.fittedvalues)
    assert_allclose(fit.predict_stderr(dates), right.get_prediction().se_mean)


def test_wide_ridge():
    wide, alphas = scale(PolynomialFeatures(4).fit_transform(X)), np.logspace(0, 5, 11)
    fit, right = lsq.ridge_cv(wide, Y, alphas, intercept=True), RidgeCV(alphas).fit(wide, Y)
    assert fit.alpha == right.alpha_
    assert_allclose(fit.coef, right.coef_, atol=1e-9)


def dated():
    return line(CO2.index, CO2, 1)


MISTAKES = {
    "x holds numbers, and the fit was made to dates": lambda: dated().predict(2005),
    "x holds durations, and the fit was made to dates": lambda: dated().predict(YEAR),
    "x holds dates, and the fit was made to durations": lambda: line(
        CO2.index - CO2.index[0], CO2, 1
    ).predict(pd.Timestamp("2005")),
    "has '2005-01-01'.*np.datetime64": lambda: dated().predict("2005-01-01"),
    "period must be given as a duration": lambda: lsq.fourier_fit(CO2.index, CO2, 1, period=365.25),
    "no fixed length": lambda: lsq.fourier_fit(CO2.index, CO2, 1, period=pd.DateOffset(years=1)),
    "to_timestamp": lambda: line(CO2.index.to_period("W"), CO2, 1),
    "x must hold numbers, but has '1960'": lambda: line(RATES.columns, RATES, 1),
    "in column 'Country Code'": lambda: line(YEARS, FERTILITY, 1),
    "in column 'day'. Only the x": lambda: lsq.lstsq(X.assign(day=CO2.index[:442]), Y),
    r"y has 219 in \(54, 219\). Pass axis=0": lambda: line(YEARS, RATES.T, 1),
    r"y has 1 in \(2225, 1\). Pass axis=0": lambda: line(CO2.index, CO2.to_frame(), 1),
    "give x one axis": lambda: line([1, 2, 3], np.ones((5, 3)), 1).predict([[1], [2]]),
    "to_frame": lambda: lsq.lstsq(X.bmi, Y),
    "swapped": lambda: lsq.lstsq(Y, X),
    "pass its transpose": lambda: lsq.lstsq(X.T, Y),
    "X and y have the same labels": lambda: lsq.lstsq(X, Y.sort_values()),
    "X and weights have the same labels": lambda: lsq.kernel_ridge(X, Y, weights=Y[::-1]),
    "x and y have the same labels": lambda: line(X.bmi, Y.sort_values(), 1),
    "columns in a different order": lambda: lsq.lstsq(X, Y).compute().predict(X.iloc[:, ::-1]),
    r"x\[0\] and x\[1\] have": lambda: lsq.curve_fit(max, (X.bmi, X.bp[::-1]), Y, [1]),
    "the fitted columns": lambda: lsq.ridge_cv(X, Y, [1]).predict(X.iloc[:, ::-1]),
    "order of the fit": lambda: lsq.kernel_ridge(X, Y).predict(X.iloc[:, ::-1]),
    "For one penalty": lambda: lsq.ridge_cv(X, Y, 1.0),
    "2 are missing": lambda: lsq.ridge_cv(X, Y, [1], cv=[None, np.nan, *"ab" * 220]),
    "RidgeCV takes a splitter": lambda: lsq.ridge_cv(X, Y, [1], cv=KFold(3)),
    "Input X contains NaN": lambda: estimators.RidgeCV().fit(X.mask(X > 0.15), Y),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()


SLIPS = {
    "one sample; for columns, pass axis=0": lambda: line(X[["bmi"]], Y.to_frame(), 1),
    "period is in the unit of x": lambda: lsq.fourier_fit(np.arange(20), Y[:20], 1, period=1),
    "uses other samples": lambda: lsq.basis_fit([lambda t: t - t.mean()], X.bmi, Y).predict([0, 1]),
}


@pytest.mark.parametrize("message", SLIPS)
def test_a_slip_is_named(message):
    with pytest.warns(lsq.FitWarning, match=message):
        SLIPS[message]()


def test_other_labels_are_read_by_position():
    fit = lsq.lstsq(X, Y.set_axis(range(1, 443)))
    assert_allclose(fit.predict(X.add_prefix("new ")), X @ np.linalg.lstsq(X, Y)[0])


def test_a_fit_with_no_errors_chooses_no_alpha(lib):
    data = np.stack([X, X.mask(X > 0.15)])
    fit = lib.fit(lsq.ridge_cv, data, Y.to_numpy(), [0.01, 1e4], intercept=True)
    assert_allclose(fit.alpha, [0.01, np.nan])


DAYS = pd.date_range("2020", periods=442, tz="UTC")


@pytest.mark.parametrize(
    "indices",
    [
        (pd.MultiIndex.from_arrays([X.index, X.index]), X.index),
        (pd.MultiIndex.from_arrays([X.index] * 2), pd.MultiIndex.from_arrays([X.index] * 3)),
        (X.index, X.index.astype("Int64")),
        (X.index.astype("category"), X.index.astype("Float64")),
        (DAYS, DAYS.tz_convert("US/Eastern")),
        (DAYS, DAYS.tz_localize(None)),
    ],
)
def test_labels_that_do_not_conflict(indices):
    for first, second in indices, indices[::-1]:
        fit = lsq.lstsq(X.set_axis(first), Y.set_axis(second))
        assert_allclose(fit.coef, np.linalg.lstsq(X, Y)[0])


@pytest.mark.parametrize("dtype", ["string", "category", "Int64"])
def test_fold_labels_in_a_series(dtype):
    labels = np.arange(442) % 3
    fit, right = (
        lsq.ridge_cv(X, Y, [1], cv=cv) for cv in (pd.Series(labels).astype(dtype), labels)
    )
    assert_allclose(fit.cv_error, right.cv_error)
