"""Batch axes, targets and missing values: each problem must equal its own separate fit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import lsq_xp as lsq
from lsq_xp import Status
from tests import oracle


@st.composite
def calls(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    batch = draw(st.lists(st.integers(2, 3), max_size=3))
    rows, columns = draw(st.sampled_from([(9, 2), (4, 7)]))

    def axes():
        return tuple(n if draw(st.booleans()) else 1 for n in batch)

    many = draw(st.booleans())
    X, y = rng.normal(size=(*axes(), rows, columns)), rng.normal(size=(*axes(), rows, 2))
    options = {"intercept": draw(st.booleans()), "stats": draw(st.booleans())}
    if draw(st.booleans()):
        options["weights"] = rng.uniform(0.5, 2, (*axes()[draw(st.integers(0, 3)) :], rows))
    if draw(st.booleans()):
        options["alpha"] = rng.uniform(0.5, 2, axes()[draw(st.integers(0, 3)) :])
    if draw(st.booleans()):
        options["nan_policy"] = "omit"
        for array, row in (X, 0), (y, 1):
            array[..., row, :][rng.random(array[..., row, :].shape) < 0.3] = np.nan
    return X, y if many else y[..., 0], options


def test_any_broadcast_equals_separate_fits(lib):
    @settings(max_examples=8 if lib.compiles else 120)
    @given(calls())
    def check(call):
        X, y, options = call
        fit = lib.lstsq(X, y, **options)
        many = y.ndim >= X.ndim
        y, coef, level = (a if many else a[..., None] for a in (y, fit.coef, fit.intercept))
        weights, alpha = (
            options.get("weights", np.ones(X.shape[-2])),
            np.asarray(options.get("alpha", 0.0)),
        )
        batch = np.broadcast_shapes(X.shape[:-2], y.shape[:-2], weights.shape[:-1], alpha.shape)
        assert coef.shape == (*batch, X.shape[-1], y.shape[-1])
        assert fit.status.shape == fit.rank.shape == fit.intercept.shape
        assert_array_equal(fit.status, Status.OK)
        X, y, weights, alpha = (
            np.broadcast_to(a, batch + a.shape[a.ndim - own :])
            for a, own in [(X, 2), (y, 2), (weights, 1), (alpha, 0)]
        )
        for *index, k in np.ndindex(*batch, y.shape[-1]):
            i = tuple(index)
            kept = ~np.isnan(X[i].sum(axis=1) + y[i][:, k])
            own = {
                "weights": weights[i] * kept,
                "alpha": float(alpha[i]),
                "intercept": options["intercept"],
            }
            right = oracle.reference(X[i], y[i][:, k], **own)
            assert_allclose([*coef[i][:, k], level[i][k]], [*right[0], right[1]], atol=1e-11)
            if options["stats"]:
                alone = lsq.lstsq(X[i], y[i][:, k], stats=True, **own).stats
                for name in "dof", "r2", "stderr", "cov":
                    found = getattr(fit.stats, name)[i]
                    assert_allclose(
                        found[..., k] if many else found, getattr(alone, name), atol=1e-9
                    )

    check()


def test_the_number_of_axes_alone_decides_how_y_is_read(lib):
    X, y = np.random.default_rng(0).normal(size=(2, 3, 3, 3))
    assert_allclose(lib.lstsq(X, y[0]).coef, np.linalg.solve(X, y[0][..., None])[..., 0])
    assert_allclose(lib.lstsq(X[0], y[0]).coef, np.linalg.solve(X[0], y[0]))
    assert_allclose(lib.lstsq(X[0], y).coef, np.linalg.solve(X[0], y))


def test_a_ridge_path(lib):
    rng, alphas = np.random.default_rng(1), np.array([0, 0.1, 10])
    for shape in (3000, 60), (60, 300):
        X, y = rng.normal(size=shape), rng.normal(size=shape[0])
        right = [oracle.reference(X, y, alpha=alpha, intercept=True)[0] for alpha in alphas]
        assert_allclose(lib.lstsq(X, y, alpha=alphas, intercept=True).coef, right, atol=1e-13)


@pytest.mark.parametrize("count", [8, 800])
@pytest.mark.parametrize("shape", [(8, 3), (3, 8)], ids=["tall", "wide"])
@pytest.mark.parametrize("policy", ["propagate", "omit"])
def test_bad_data_stays_in_its_own_problem(lib, count, shape, policy):
    rng = np.random.default_rng(2)
    X, y, weights = (
        rng.normal(size=(count, *shape)),
        rng.normal(size=(count, shape[0], 2)),
        np.ones((count, shape[0])),
    )
    clean = lib.lstsq(X, y, weights=weights, nan_policy=policy, intercept=True)
    X[0, 1, 1], X[1, 0, 2], y[2, 1, 0], y[3, 0, 1] = np.nan, np.inf, np.nan, -np.inf
    weights[4], weights[5, 0], weights[6, 1] = 0, np.inf, np.nan
    fit = lib.lstsq(X, y, weights=weights, nan_policy=policy, intercept=True)

    bad, gap = Status.INVALID_DATA, Status.OK if policy == "omit" else Status.INVALID_DATA
    right = [
        [gap, gap],
        [bad, bad],
        [gap, 0],
        [0, bad],
        [Status.NO_DATA] * 2,
        [bad, bad],
        [gap, gap],
    ]
    assert_array_equal(fit.status[:7], right)
    assert_array_equal(np.isnan(fit.coef), np.broadcast_to(fit.status[:, None] > 1, fit.coef.shape))
    assert_array_equal(np.isnan(fit.intercept), fit.status > 1)
    assert_allclose(fit.coef[7:], clean.coef[7:], rtol=1e-11 if policy == "omit" else 0)
    assert_allclose(fit.coef[[2, 3], :, [1, 0]], clean.coef[[2, 3], :, [1, 0]], rtol=1e-11)


@pytest.mark.parametrize(("count", "rows"), [(1, 6), (300, 6), (1, 100_000)])
def test_a_row_of_weight_zero_may_hold_anything(lib, count, rows):
    rng = np.random.default_rng(3)
    X, y, weights = rng.normal(size=(count, rows, 2)), rng.normal(size=(count, rows)), np.ones(rows)
    X[:, 1], y[:, 1], X[:, -1, 0], weights[[1, -1]] = np.nan, np.inf, 1e308, 0
    fit = lib.lstsq(X, y, weights=weights, intercept=True, nan_policy="raise")
    assert_allclose(
        fit.coef[-1], oracle.reference(X[-1], y[-1], weights=weights, intercept=True)[0]
    )


def test_bad_targets_among_many(lib):
    rng = np.random.default_rng(4)
    X, y = rng.normal(size=(9, 2)), rng.normal(size=(50, 9))
    right = np.linalg.lstsq(X, y.T)[0].T
    y[7, 2], y[9, 0], right[[7, 9]] = np.nan, np.inf, np.nan
    fit = lib.lstsq(X[None], y)
    assert_allclose(fit.coef, right)
    assert_array_equal(np.flatnonzero(fit.status), [7, 9])


@pytest.mark.parametrize(
    ("x_shape", "y_shape", "coef", "status"),
    [
        ((0, 5, 2), (0, 5), (0, 2), (0,)),
        ((1, 5, 2), (0, 5), (0, 2), (0,)),
        ((5, 2), (5, 0), (2, 0), (0,)),
        ((2, 0, 2, 3), (2,), (2, 0, 3), (2, 0)),
    ],
)
def test_an_empty_batch(lib, x_shape, y_shape, coef, status):
    fit = lib.lstsq(np.ones(x_shape), np.ones(y_shape), stats=True, intercept=True)
    assert (fit.coef.shape, fit.stats.stderr.shape) == (coef, coef)
    assert (fit.status.shape, fit.stats.rss.shape) == (status, status)


def test_no_rows_and_no_columns(lib):
    fit = lib.lstsq(np.ones((0, 2)), np.ones(0))
    assert (fit.status, fit.coef.shape, np.isnan(fit.coef).all()) == (Status.NO_DATA, (2,), True)
    fit = lib.lstsq(np.ones((3, 0)), np.array([1.0, 2, 6]), intercept=True, stats=True)
    assert (fit.status, fit.rank, fit.coef.shape, fit.stats.cov.shape) == (
        Status.OK,
        0,
        (0,),
        (0, 0),
    )
    assert_allclose([fit.intercept, fit.stats.dof, fit.stats.intercept_stderr**2], [3, 2, 7 / 3])
    assert lsq.pinv(lib.array(np.ones((3, 0)))).shape == (0, 3)


def test_an_answer_that_overflows_is_not_ok(lib):
    X = np.float32([[1e-30], [2e-30]])
    for design in X, np.tile(X, (300, 1, 1)):
        assert_array_equal(lib.lstsq(design, np.float32([1e30, 2e30])).status, Status.INVALID_DATA)


@pytest.mark.parametrize("many", [False, True])
def test_predict(lib, many):
    rng = np.random.default_rng(5)
    X, y = rng.normal(size=(4, 9, 2)), rng.normal(size=(4, 9, 3) if many else (4, 9))
    fit = lsq.lstsq(lib.array(X), lib.array(y), intercept=True)
    coef, level = (
        lib.host(a) if many else lib.host(a)[..., None] for a in (fit.coef, fit.intercept)
    )
    for new in X, X[0, :5], rng.normal(size=(2, 1, 5, 2)):
        right = new @ coef + level[:, None]
        assert_allclose(lib.host(fit.predict(lib.array(new))), right if many else right[..., 0])
    assert_allclose(lib.host(fit.predict(X[0].tolist())), lib.host(fit.predict(lib.array(X[0]))))
