"""`plan`, and that `lstsq` does what it says."""

import pickle
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import lsq_xp as lsq
from lsq_xp._backends.arrays import Arrays
from lsq_xp._backends.numpy_ import NumpyBackend
from lsq_xp._solver import ladder
from tests import oracle
from tests.conftest import needs


def blank(*shape, dtype=np.float64):
    return np.broadcast_to(dtype(1), shape)


def reweighted(rows=1_100, columns=1_000, sets=40):
    """A tall design that is cheaper in the dual, whose Gram matrix all its problems share."""
    return {"X": blank(rows, columns), "y": blank(rows), "weights": blank(sets, rows)}


def test_the_smaller_matrix_wins_far_from_the_crossover(lib):
    X = lib.array(np.ones((400, 70)))
    tall, wide = lsq.plan(X, X[:, 0], alpha=1.0), lsq.plan(X.T, X[0, :], alpha=1.0)
    assert (tall.method, wide.method) == ("primal", "dual")
    assert 0 < tall.seconds["primal"] < tall.seconds["dual"]
    assert 0 < wide.bytes["dual"] < wide.bytes["primal"]


def test_a_shared_design_moves_the_crossover():
    assert lsq.plan(**reweighted(), alpha=1.0).method == "dual"
    assert lsq.plan(blank(40, 1_100, 1_000), blank(40, 1_100), alpha=1.0).method == "primal"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "singular"),
        ({"alpha": 1e-9}, "singular"),
        ({"alpha": np.ones(40)}, "alpha is an array"),
        ({"alpha": 1.0, "stats": True}, "statistics"),
    ],
)
def test_the_larger_matrix_is_not_chosen_if_it_cannot_serve(options, reason):
    plan = lsq.plan(**reweighted(), **options)
    assert plan.method == "primal"
    assert reason in plan.reason or plan.seconds["primal"] <= plan.seconds["dual"] / 0.95


def test_a_form_that_does_not_fit_is_not_chosen():
    call = reweighted(11_000, 10_000)
    roomy = lsq.plan(**call, alpha=100.0)
    assert roomy.method == "dual"
    with mock.patch.object(Arrays, "memory", return_value=roomy.bytes["dual"] - 1):
        tight = lsq.plan(**call, alpha=101.0)
    assert (tight.method, tight.reason) == ("primal", "the dual form does not fit in memory")


@given(
    rows=st.integers(2, 90),
    ratio=st.floats(0.7, 1.3),
    sets=st.sampled_from([1, 7, 300]),
    power=st.integers(-12, 2),
    dtype=st.sampled_from([np.float32, np.float64]),
    intercept=st.booleans(),
)
def test_lstsq_follows_the_plan_and_stays_on_the_first_rung(
    rows, ratio, sets, power, dtype, intercept
):
    rng = np.random.default_rng(rows)
    X, y = (
        rng.normal(size=(rows, round(rows / ratio))).astype(dtype),
        rng.normal(size=rows).astype(dtype),
    )
    options = {
        "weights": rng.uniform(0.5, 1.5, (sets, rows)),
        "alpha": 10.0**power,
        "intercept": intercept,
    }
    plan = lsq.plan(X, y, **options)
    with (
        mock.patch.object(ladder, "first_rung", wraps=ladder.first_rung) as rung,
        mock.patch.object(NumpyBackend, "shortcut", return_value=None),
    ):
        fit = lsq.lstsq(X, y, **options)
    assert fit.method == plan.method
    assert [call.args[1].method for call in rung.call_args_list] == [plan.method]


def test_the_table_shows_both_forms_and_the_reason():
    text = repr(plan := lsq.plan(**reweighted(), alpha=1.0))
    assert text.startswith("Plan: dual, because it is predicted to be faster.")
    assert f"{plan.seconds['primal'] * 1e3:,.2f} ms" in text
    assert "* dual" in text
    assert "built in, measured" in text
    assert repr(pickle.loads(pickle.dumps(plan))) == text


def test_a_plan_is_cached_by_everything_that_it_depends_on():
    X, y = blank(30, 500), blank(30)
    assert lsq.plan(X, y) is lsq.plan(X.copy(), y.copy())
    assert lsq.plan(X, y, method="primal").method == "primal"
    assert "the dual Gram matrix, which is used" in lsq.plan(X, y, method="primal").reason
    assert lsq.plan(blank(30, 500, dtype=np.float32), y.astype("f")).bytes != lsq.plan(X, y).bytes
    with pytest.raises(TypeError, match="intercept must be True or False"):
        lsq.plan(X, y, intercept=0)
    with pytest.raises(ValueError, match="does not go with X"):
        lsq.plan(X, blank(31))


def test_under_jit_and_on_abstract_arrays():
    jax = needs("jax")
    X, y = jax.ShapeDtypeStruct((10**6, 40, 900), "float32"), jax.ShapeDtypeStruct((40,), "float32")
    abstract, seen = lsq.plan(X, y, alpha=1.0), []
    jax.jit(lambda X, y: seen.append(lsq.plan(X, y, alpha=1.0))).trace(X, y)
    assert (abstract.method, abstract.profile.library) == ("dual", "jax")
    assert seen[0].seconds == abstract.seconds


def test_an_estimated_profile_says_so():
    X = needs("torch").empty(10**5, 32, 4, device="meta")
    plan = lsq.plan(X, X[..., 0])
    assert not plan.profile.measured
    assert "not measured" in repr(plan)


def test_the_kernel_pays_only_for_large_jobs():
    assert "fused" in repr(lsq.plan(blank(10**5, 16, 3), blank(10**5, 16))).splitlines()[2]
    assert "fused" in repr(lsq.plan(blank(10**6, 16), blank(10**6))).splitlines()[2]
    assert "fused" not in repr(lsq.plan(blank(10, 16, 3), blank(10, 16)))


def test_the_chosen_dual_of_a_tall_problem_is_right():
    rng = np.random.default_rng(0)
    X, y, weights = rng.normal(size=(330, 300)), rng.normal(size=330), rng.random((30, 330)) + 0.1
    fit = lsq.lstsq(X, y, weights=weights, alpha=2.0, intercept=True)
    coef, level = oracle.reference(X, y, weights=weights[-1], alpha=2.0, intercept=True)
    assert fit.method == "dual"
    assert_allclose([*fit.coef[-1], fit.intercept[-1]], [*coef, level], atol=1e-12)


def test_one_target_never_starts_at_qr(lib):
    for shape in (20_000, 300), (3_000, 1_500), (200, 50_000):
        X, y = (lib.array(np.zeros(s, np.float32)) for s in (shape, shape[:1]))
        assert "QR" not in repr(lsq.plan(X, y))
