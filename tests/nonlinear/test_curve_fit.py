"""`curve_fit` against SciPy, closed forms and NIST."""

import json
import pickle

import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import lsq_xp as lsq
from lsq_xp import Status
from tests.conftest import needs
from tests.libraries import Numpy, library_named
from tests.test_nist import digits

NUMPY = Numpy()
X = np.linspace(-5, 5, 40)
TIGHT = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}


def space(x):
    """The caller's library, for a model that serves them all."""
    from array_api_compat import array_namespace

    return __import__("cupy") if "double" in type(x).__module__ else array_namespace(x)


def peak(x, height, centre, width, floor):
    return height * space(x).exp(-0.5 * ((x - centre) / width) ** 2) + floor


def logistic(x, a, b):
    return 1 / (1 + space(x).exp(-a * x - b))


def sines(x, a, f, b, g):
    return a * space(x).sin(f * x) + b * space(x).sin(g * x)


def spot(x, height, row, column, width):
    return height * space(x[0]).exp(-((x[0] - row) ** 2 + (x[1] - column) ** 2) / (2 * width**2))


def line(x, level, slope):
    return level + slope * x


@pytest.mark.parametrize(
    ("model", "truth", "p0"),
    [
        (peak, [3, 0.5, 1.2, 1], [2, 0, 1, 0]),
        (logistic, [1.5, -1], [0, 0]),
        (sines, [2, 1, 1, 2.5], [1, 1.1, 1, 2.4]),
    ],
    ids=["peak", "logistic", "sines"],
)
def test_a_batch_with_gaps_weights_and_statistics(lib, model, truth, p0):
    rng = np.random.default_rng(0)
    y, weights = model(X, *truth) + 0.03 * rng.normal(size=(2, 3, 40)), rng.uniform(0.5, 2, 40)
    y[0, 0], y[0, 1, 3], y[1, :, 7] = np.nan, np.inf, np.nan
    fit = lib.fit(lsq.curve_fit, model, X, y, p0, weights=weights, nan_policy="omit", stats=True)
    assert_array_equal(fit.status, [[3, 2, 0], [0, 0, 0]])
    assert np.isnan(fit.params[0, :2]).all()
    kept = np.arange(40) != 7
    params, cov = scipy.optimize.curve_fit(
        model,
        X[kept],
        y[1, 2, kept],
        truth,
        weights[kept] ** -0.5,
        method="trf",
        jac="3-point",
        **TIGHT,
    )
    assert_allclose(fit.params[1, 2], params, rtol=1e-7)
    assert_allclose(fit.stats.cov[1, 2], cov, rtol=1e-5, atol=1e-12)
    assert_allclose(fit.predict(X)[1, 2], model(X, *params), atol=1e-7)
    assert fit.stats.dof[1, 2] == 39 - len(p0)


def test_a_spot_in_two_variables(lib):
    x = tuple(lib.array(a.ravel().astype(np.float32)) for a in np.mgrid[:9, :9])
    truth = np.array([[50, 4.3, 3.6, 1.4], [20, 3.1, 5, 2]], np.float32)
    y = spot([lib.host(a) for a in x], *truth.T[..., None])
    fit = lib.fit(lsq.curve_fit, spot, x, y, [30, 4, 4, 1.5])
    assert (fit.params.dtype, fit.status.tolist()) == (np.float32, [0, 0])
    assert_allclose(fit.params, truth, rtol=1e-5)
    assert_allclose(fit.predict(x), y, atol=1e-4)


def test_a_bound_is_solved_for(lib):
    x, y = np.array([0.0, 1, 2]), np.array([0.0, 2, 4])
    fit = lib.fit(lsq.curve_fit, line, x, y, [0, 0], bounds=(-np.inf, [np.inf, 1]))
    assert_allclose([*fit.params, fit.status], [1, 1, 0])


@given(seed=st.integers(0, 9999))
def test_bounds_against_scipy_and_never_crossed(seed):
    rng = np.random.default_rng(seed)
    truth = np.array([3, 0.5, 1.2, 1])
    lower = truth + rng.uniform(-0.6, 0.2, 4)
    upper = lower + rng.uniform(0.05, 0.9, 4)
    y, p0 = peak(X, *truth) + 0.1 * rng.normal(size=40), rng.uniform(lower, upper)

    def watched(x, *params):
        assert all(
            (low <= p).all() and (p <= high).all()
            for low, p, high in zip(lower, params, upper, strict=True)
        )
        return peak(x, *params)

    fit = lsq.curve_fit(watched, X, y, p0, bounds=(lower, upper))
    right, _ = scipy.optimize.curve_fit(peak, X, y, p0, bounds=(lower, upper), **TIGHT)
    assert_allclose(fit.params, right, atol=1e-6)


def test_equal_bounds_fix_a_parameter():
    fit = lsq.curve_fit(line, [0, 1, 2], [0, 2, 4], [5, 5], bounds=([1, -9], [1, 9]))
    assert_allclose(fit.params, [1, 1.4])


@pytest.mark.parametrize(
    ("shift", "unit", "level"), [(1.7e9, 1, 0), (0, 1e-12, 0), (0, 1e15, 0), (0, 1, 1e7)]
)
def test_differences_at_any_scale(shift, unit, level):
    y = peak(X, 3, 0.5, 1.2, 1) + 0.05 * np.random.default_rng(0).normal(size=40)
    plain = lsq.curve_fit(peak, X, y, [2, 0, 1, 0], stats=True)
    fit = lsq.curve_fit(peak, shift + unit * X, y + level, [2, shift, unit, level], stats=True)
    units = np.array([1, unit, unit, 1])
    assert_allclose((fit.params - [0, shift, 0, level]) / units, plain.params, atol=2e-6)
    assert_allclose(fit.stats.stderr / units, plain.stats.stderr, rtol=1e-3)


@pytest.mark.parametrize("back", [np.float32, float])
def test_a_model_that_computes_in_float32(back):
    def coarse(x, *params):
        return peak(*(a.astype(np.float32) for a in (x, *params))).astype(back)

    y = peak(X, 3, 0.5, 1.2, 1) + 0.05 * np.random.default_rng(0).normal(size=40)
    fits = [lsq.curve_fit(model, X, y, [2, 0, 1, 0]) for model in (coarse, peak)]
    assert_allclose(fits[0].params, fits[1].params, rtol=1e-4)


def test_a_trial_that_gives_nan_is_rejected():
    x = np.arange(1.0, 9)
    fit = lsq.curve_fit(lambda x, a: np.log(a * x), x, np.log(0.01 * x), [5])
    assert_allclose(fit.params, 0.01)


def test_a_jacobian_as_an_array_or_a_list():
    y = 1 + 2 * X
    for jac in lambda x, a, b: [1, x], lambda x, a, b: np.stack([x**0, x], -1):
        assert_allclose(lsq.curve_fit(line, X, y, [0, 0], jac=jac).params, [1, 2])
    fit = NUMPY.fit(lsq.curve_fit, line, X, y, [0, 0], jac=lambda x, a, b: [-1, -x])
    assert fit.status == Status.NOT_CONVERGED


@pytest.mark.parametrize(
    ("model", "y", "p0", "status"),
    [
        (lambda x, a, b: a * b * x, X + np.cos(X), [1, 2], Status.RANK_DEFICIENT),
        (lambda x, a, b: (a + b) * x, 5 * X, [1, 2], Status.RANK_DEFICIENT),
        (peak, peak(X, 3, 0, 1, 0), [1, 900, 1, 0], Status.NOT_CONVERGED),
        (logistic, 1.0 * (X > 0), [1, 0], Status.NOT_CONVERGED),
        (lambda x, a: space(x).exp(a) + 0 * x, X**0 - 2, [0], Status.NOT_CONVERGED),
    ],
    ids=["product", "sum", "flat", "separable", "runaway"],
)
def test_what_is_not_a_minimum_is_reported(lib, model, y, p0, status):
    fit = lib.fit(lsq.curve_fit, model, X, y, p0)
    assert fit.status == status
    assert np.isfinite(fit.params).all()


def test_a_symmetric_start_does_not_end_on_the_saddle():
    y = peak(X, 1, -2.5, 1, 0) + peak(X, 1, 2.5, 1, 0)
    fit = lsq.curve_fit(lambda x, a, c: peak(x, a, c, 1, 0), X, y, [1, 0])
    assert_allclose(abs(fit.params), [1, 2.5], atol=0.02)


def test_slow_problems_do_not_hold_up_the_batch(capsys):
    calls = []

    def counted(x, a, b):
        calls.append(a.size)
        return logistic(x, a, b)

    y = logistic(X, np.linspace(1, 2, 30_000)[:, None], 0.3)
    lsq.curve_fit(counted, X, y, [1, 0])
    plain, y[::3000] = sum(calls), X > 0
    calls.clear()
    with pytest.warns(lsq.FitWarning, match="10 NOT_CONVERGED"):
        fit = lsq.curve_fit(counted, X, y, [1, 0], progress=True)
    assert sum(calls) < 1.1 * plain
    assert max(calls) < 5_000
    assert "30000/30000" in capsys.readouterr().err
    assert_allclose(fit.params[-1], [2, 0.3])


def test_steps_empty_batches_and_pickle():
    y = peak(X, 3, 0.5, 1.2, 1)
    short = NUMPY.fit(lsq.curve_fit, peak, X, y, [2, 0, 1, 0], max_steps=2)
    assert (short.steps, short.status) == (2, Status.NOT_CONVERGED)
    assert lsq.curve_fit(peak, X, np.empty((0, 40)), [2, 0, 1, 0]).params.shape == (0, 4)
    fit = pickle.loads(
        pickle.dumps(lsq.curve_fit(peak, X, y[:, None], [[2, 0, 1, 0], [4, 1, 2, 1]], axis=0))
    )
    assert_allclose(fit.predict(X), np.stack([y, y], -1))
    assert NUMPY.fit(lsq.curve_fit, peak, X[:3], y[:3], [2, 0, 1, 0], stats=True).status != 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": (1, 0)}, "lower <= upper"),
        ({"bounds": ([0, 0, 0], 1)}, "each of bounds"),
        ({"model": lambda x, a, b: np.ones(3)}, "model must return"),
        ({"jac": lambda x, a, b: [x]}, "2 derivatives"),
        ({"tol": 0}, "tol must be"),
    ],
)
def test_wrong_calls(options, message):
    with pytest.raises(ValueError, match=message):
        lsq.curve_fit(**{"model": line, "x": X, "y": X, "p0": [0, 0]} | options)


def nist_runs(shared, lib, units):
    for name, case in json.loads((shared / "nist" / "nonlinear.json").read_text()).items():
        code = compile(case["model"].replace("x[...,", "x["), name, "eval")
        x, count = tuple(map(lib.array, np.array(case["x"], float).T)), len(case["certified"])
        unit, y_unit = (10.0 ** (7 - 5 * np.arange(count)), 1e-9) if units else (np.ones(count), 1)

        def model(x, *b, code=code, unit=unit, y_unit=y_unit):
            b = [p / float(u) for p, u in zip(b, unit, strict=True)]
            return y_unit * eval(code, {"xp": space(x[0]), "x": x if len(x) > 1 else x[0], "b": b})

        starts = np.array([case["start1"], case["start2"]]) * unit
        fit = lib.fit(lsq.curve_fit, model, x, y_unit * np.array(case["y"]), starts, stats=True)
        for params, stderr, status in zip(fit.params, fit.stats.stderr, fit.status, strict=True):
            found = (
                digits(params / unit, case["certified"]),
                digits(stderr / unit, case["certified_sd"]),
            )
            yield name, status, *found


@pytest.mark.parametrize(("library", "units"), [("numpy", False), ("numpy", True), ("jax", True)])
def test_nist(shared, library, units):
    needs(library)
    lib = library_named(library)
    with lib.double_precision():
        runs = list(nist_runs(shared, lib, units))
    good = [run for run in runs if run[1] == Status.OK]
    print([run for run in runs if run[1]], min(run[2] for run in good))
    assert (len(runs), sum(run[2] >= 6 for run in good) >= 52) == (54, True)
    assert min(run[2] for run in good) >= 4
    # The residuals of Lanczos1 are the rounding of its data.
    assert all(run[3] >= (2 if run[0] == "Lanczos1" else 5) for run in good)


def test_a_model_that_indexes_x(lib):
    def model(x, a, b):
        return a * x + b * space(x).exp(x[0, ...] - x)

    assert_allclose(lib.fit(lsq.curve_fit, model, X, model(X, 3, 2), [1, 1]).params, [3, 2])
    for wrong in model, lambda x, a, b: a * x[0, ...] + b * x[1, ...]:
        with pytest.raises(ValueError, match="mixes its series"):
            lib.fit(lsq.curve_fit, wrong, np.stack([X, X / 2]), X, [1, 1])


def test_a_model_that_mixes_series_is_refused_under_jit():
    fit = needs("jax").jit(lambda x: lsq.curve_fit(lambda x, a: a * x[0] * x[1], x, X, [1.0]))
    with pytest.raises(ValueError, match="mixes its series"):
        fit(np.stack([X, X / 2]))


def test_float32_peaks_far_from_zero(lib):
    x = np.linspace(6550, 6576, 60)
    y = peak(x, 30, 6563, 2, 1) + np.random.default_rng(0).normal(size=(100, 60))
    right = lsq.curve_fit(peak, x, y, [20, 6562, 3, 0.5], stats=True)
    fit = lib.fit(lsq.curve_fit, peak, x.astype("f4"), y.astype("f4"), [20, 6562, 3, 0.5])
    assert_array_equal(fit.status, 0)
    assert (abs(fit.params - right.params) < 0.1 * right.stats.stderr).all()


@pytest.mark.parametrize("p0", [[1, 5, 1], [1, 1, 1]])
def test_a_first_step_does_not_land_where_the_model_is_flat(p0):
    def decay(x, a, t, c):
        return a * np.exp(-x / t) + c

    y = decay(X + 5, 5, 0.8, 0.3) + 0.2 * np.random.default_rng(0).normal(size=(50, 40))
    fits = [lsq.curve_fit(decay, X + 5, y, p, bounds=(1e-6, np.inf)) for p in (p0, [5, 0.8, 0.3])]
    assert_allclose(fits[0].params, fits[1].params, rtol=1e-6)


def test_a_derivative_that_is_zero_times_infinity(lib):
    def stretched(x, a, t, b):
        return a * space(x).exp(-((x / t) ** b))

    fit = lib.fit(lsq.curve_fit, stretched, X + 5, stretched(X + 5, 5, 2, 0.7), [4, 1, 0.8])
    assert_allclose([*fit.params, fit.status], [5, 2, 0.7, 0])
