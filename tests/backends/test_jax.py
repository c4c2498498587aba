"""`lstsq` under JAX's transformations."""

import gc
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lsq_xp as lsq
from lsq_xp import Status
from tests import oracle
from tests.backends import derivatives
from tests.conftest import needs

jax = needs("jax")
jnp = jax.numpy

EVERY_OPTION = {"intercept": True, "nan_policy": "omit", "stats": True}
SIDES = pytest.mark.parametrize("shape", [(9, 3), (3, 9)], ids=["tall", "wide"])


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def eps(request):
    with jax.enable_x64(request.param):
        yield float(jnp.finfo(jnp.zeros(()).dtype).eps)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def data(*shape):
    rng = np.random.default_rng(0)
    return jnp.asarray(rng.normal(size=shape)), jnp.asarray(rng.normal(size=shape[:-1]))


def assert_trees_close(found, right, **tolerance):
    jax.tree.map(lambda a, b: assert_allclose(a, b, **tolerance), found, right)


@SIDES
def test_jit_with_traced_options_and_results_as_pytrees(eps, shape):
    X, y = data(70, *shape)
    y, weights, alpha = y.at[3, 1].set(jnp.nan), y**2 + 1, jnp.linspace(0.1, 1, 70)
    fit = jax.jit(lambda X, y, w, a: lsq.lstsq(X, y, weights=w, alpha=a, **EVERY_OPTION))(
        X, y, weights, alpha
    )
    right = lsq.lstsq(
        *map(np.float64, (X, y)),
        weights=np.float64(weights),
        alpha=np.float64(alpha),
        **EVERY_OPTION,
    )
    assert_trees_close(fit, right, rtol=1e4 * eps, atol=1e3 * eps)
    assert fit.coef.dtype == fit.stats.cov.dtype == X.dtype
    assert_allclose(
        jax.jit(lambda fit, X: fit.predict(X))(fit, X), right.predict(np.float64(X)), atol=1e3 * eps
    )


def test_what_cannot_be_seen_sets_a_status(eps):
    X, y = data(4, 6, 2)
    weights, alpha = jnp.ones((4, 6)).at[1, 0].set(-1).at[2].set(0), jnp.array([0, 0, 0, -1e-3])
    fit = jax.jit(lambda w, a: lsq.lstsq(X, y, weights=w, alpha=a))(weights, alpha)
    assert_array_equal(
        fit.status, [Status.OK, Status.INVALID_DATA, Status.NO_DATA, Status.INVALID_DATA]
    )
    with pytest.raises(ValueError, match="weights must be zero or more"):
        jax.jit(lambda y: lsq.lstsq(X, y, weights=weights))(y)
    with pytest.raises(ValueError, match="cannot raise on traced values"):
        jax.jit(lambda y: lsq.lstsq(X, y, nan_policy="raise"))(y)


def test_dtypes(eps):
    X, y = np.array([[1, 0], [1, 1], [1, 2]]), [1, 3, 5]
    assert lsq.lstsq(jnp.asarray(X), y).coef.dtype == jnp.zeros(()).dtype
    fit = lsq.lstsq(
        jnp.asarray(X, jnp.bfloat16), jnp.asarray(y, jnp.float16), alpha=jnp.zeros((), int)
    )
    assert fit.coef.dtype == jnp.float32
    assert_allclose(fit.coef, [1, 2], rtol=1e-6)


def test_strict_promotion_settings_do_not_reach_the_solver():
    X, y = data(5, 8, 2)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        gradient = jax.grad(lambda y: lsq.lstsq(X, y, alpha=1.0, **EVERY_OPTION).intercept.sum())(y)
    assert_allclose(gradient.sum(axis=1), 1, rtol=1e-5)


@pytest.mark.parametrize(
    "axes",
    [
        (0, 0, 0, 0),
        (None, 0, None, None),
        (None, None, 0, None),
        (None, None, None, 0),
        (0, None, None, None),
    ],
    ids=str,
)
@pytest.mark.parametrize("policy", ["propagate", "omit"])
def test_vmap_over_any_argument(x64, axes, policy):
    X, y = data(5, 2, 8, 3)
    y = y.at[1, 0, 2].set(jnp.nan)
    arguments = [
        a if axis == 0 else a[0]
        for a, axis in zip((X, y, X[..., 0] ** 2, X[:, 0, 0, 0] ** 2), axes, strict=True)
    ]

    def fit(X, y, weights, alpha):
        return lsq.lstsq(
            X, y, weights=weights, alpha=alpha, intercept=True, stats=True, nan_policy=policy
        )

    mapped = jax.vmap(fit, axes)(*arguments)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lsq_xp._checks.warn", lambda *_: None)
        for i in range(5):
            own = fit(
                *(
                    np.asarray(a[i] if axis == 0 else a)
                    for a, axis in zip(arguments, axes, strict=True)
                )
            )
            assert_trees_close(
                jax.tree.map(lambda a, i=i: a[i], mapped), own, rtol=1e-9, atol=1e-12
            )


@SIDES
def test_the_contract_under_nested_vmap(eps, shape):
    rng, dtype = np.random.default_rng(1), jnp.zeros(()).dtype
    X = np.stack(
        [oracle.design(rng, *shape, k) for k in rng.permutation(np.geomspace(1, 0.003 / eps, 600))]
    ).astype(dtype)
    y = np.stack([oracle.target(rng, a, 0.1) for a in X]).astype(dtype)
    fit = jax.jit(jax.vmap(jax.vmap(lsq.lstsq)))(X.reshape(20, 30, *shape), y.reshape(20, 30, -1))
    assert fit.ok.all()
    coef = np.reshape(fit.coef, (600, -1))
    assert max(oracle.excess(X[i], y[i], coef[i]) for i in range(0, 600, 7)) <= 1


def lowered(function, *arguments, platform="cuda"):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def batch_of_qr(text):
    """The most problems that any QR factorisation is given."""
    shapes = re.findall(r"geqrf.*?: \(tensor<([\dx]+)x\d+x\d+xf", text)
    return max(np.prod([int(n) for n in shape.split("x")]) for shape in shapes)


@pytest.mark.parametrize("transform", [lambda f: f, jax.vmap], ids=["jit", "vmap"])
def test_hard_problems_are_paid_for_only_where_they_occur(transform):
    X, y = (
        jax.ShapeDtypeStruct((100_000, 16, 3), "float32"),
        jax.ShapeDtypeStruct((100_000, 16), "float32"),
    )
    text = lowered(transform(lsq.lstsq), X, y)
    assert batch_of_qr(text) <= 200
    assert "stablehlo.case" in text


def test_a_shared_design_is_not_expanded():
    X, weights = jnp.ones((1, 500, 20)), jax.ShapeDtypeStruct((20_000, 500), "float32")
    for stats in False, True:
        compiled = (
            jax.jit(lambda w, s=stats: lsq.lstsq(X, w, weights=w, intercept=True, stats=s).coef)
            .lower(weights)
            .compile()
        )
        assert compiled.memory_analysis().temp_size_in_bytes < 20_000 * X.nbytes / 4


def test_pieces_of_a_shared_design(x64):
    X, y = data(701, 300, 20)
    fit = lsq.lstsq(X[:1], y, weights=y**2, intercept=True, stats=True)
    right = lsq.lstsq(
        np.asarray(X[:1]), np.asarray(y), weights=np.asarray(y**2), intercept=True, stats=True
    )
    assert_trees_close(fit, right, rtol=1e-8, atol=1e-13)


@pytest.mark.parametrize("kind", derivatives.KINDS)
@pytest.mark.parametrize("side", derivatives.SHAPES)
def test_derivatives_against_finite_differences(x64, side, kind):
    from jax.test_util import check_grads

    parameters, results = derivatives.case(side, kind)
    function = jax.jit(lambda *arrays: results(jnp.asarray, *arrays))
    check_grads(function, parameters, order=1, eps=1e-6, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("kind", ["options", "deficient options"])
@pytest.mark.parametrize("side", derivatives.SHAPES)
def test_hessian(x64, side, kind):
    parameters, results = derivatives.case(side, kind)
    directions = [np.random.default_rng(1).normal(size=(2, *p.shape)) for p in parameters]

    def loss(t):
        moved = (p + jnp.tensordot(t, d, 1) for p, d in zip(parameters, directions, strict=True))
        return sum(jnp.sin(part).sum() for part in results(jnp.asarray, *moved))

    gradient, step = jax.jit(jax.grad(loss)), 1e-6
    right = [(gradient(step * e) - gradient(-step * e)) / (2 * step) for e in np.eye(2)]
    assert_allclose(jax.jit(jax.hessian(loss))(np.zeros(2)), right, rtol=1e-5)


def test_the_gradient_at_repeated_singular_values(eps):
    X, y = jnp.eye(3, 2), jnp.array([1.0, 2, 3])
    by_x, by_y = jax.grad(lambda X, y: lsq.lstsq(X, y).coef.sum(), (0, 1))(X, y)
    assert_allclose(by_x, [[-1, -2], [-1, -2], [3, 3]], atol=30 * eps)
    assert_allclose(by_y, [1, 1, 0], atol=30 * eps)


def test_the_gradient_of_pinv(x64):
    X = data(5, 3)[0]
    right = jax.grad(lambda X: jnp.sin(jnp.linalg.pinv(X)).sum())(X)
    assert_allclose(jax.grad(lambda X: jnp.sin(lsq.pinv(X)).sum())(X), right, atol=1e-12)


@SIDES
@pytest.mark.parametrize(
    "options", [{}, {"intercept": True, "stats": True}], ids=["plain", "stats"]
)
def test_a_failed_problem_leaves_shared_gradients_alone(eps, shape, options):
    X, y = data(5, *shape)
    X, gaps = X.at[2, 0, 0].set(jnp.nan), jnp.zeros_like(y).at[3, 1].set(jnp.inf)
    weights = jnp.ones_like(y).at[4].set(0)

    def loss(scale, shift, alpha, count):
        own = {"weights": weights[:count] * alpha} if options else {}
        fit = lsq.lstsq(
            X[:count] + scale, (y + gaps + shift)[:count], alpha=alpha, **own, **options
        )
        return sum(
            (a[:2] ** 2).sum()
            for a in [fit.coef, fit.intercept] + ([fit.stats.stderr] if options else [])
        )

    gradient = jax.jit(jax.grad(loss, (0, 1, 2)), static_argnums=3)
    assert_allclose(
        gradient(0.1, 0.2, 0.5, 5), gradient(0.1, 0.2, 0.5, 2), rtol=1e4 * eps, atol=100 * eps
    )


def test_scan_carries_a_fit_through_grad_and_vmap(x64):
    X, y = data(4, 3, 8, 2)

    def total(solve, alpha, X, y):
        def step(fit, pair):
            fit = solve(pair[0], pair[1] + pair[0] @ fit.coef, alpha)
            return fit, fit.coef.sum()

        return jax.lax.scan(step, solve(X[0], y[0], alpha), (X, y))[1].sum()

    def bare(X, y, alpha):
        coef = jnp.linalg.solve(X.T @ X + alpha * jnp.eye(2), X.T @ y)
        return lsq.LinearFit(coef, None, None, None, None, "primal", False)

    found, right = (
        jax.jit(jax.vmap(jax.grad(lambda *a, s=solve: total(s, *a), (0, 1)), (None, 0, 0)))(
            0.3, X, y
        )
        for solve in (lambda X, y, alpha: lsq.lstsq(X, y, alpha=alpha), bare)
    )
    assert_trees_close(found, right, atol=1e-12)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("shape", [(64, 1009, 8), (1009, 40), (3, 12, 1009)], ids=str)
def test_full_precision_and_no_square_buffer_on_accelerators(platform, shape):
    def loss(X, y):
        fit = jax.jit(
            lambda X, y: lsq.lstsq(
                X, y, weights=y**2, alpha=0.1, intercept=True, stats=shape[-2] == 1009
            )
        )(X, y)
        return (
            fit.predict(X).sum()
            + (0 if fit.stats is None else fit.stats.stderr.sum())
            + lsq.pinv(X).sum()
        )

    text = lowered(jax.grad(loss, (0, 1)), *data(*shape), platform=platform)
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    assert shape[-1] == 1009 or not re.search(r"\b1009x1009x|x1009x1009x", text)
    assert "callback" not in text


def test_export_round_trip():
    needs("flatbuffers")
    X, y = data(3, 8, 2)
    function = jax.jit(lambda X, y: lsq.lstsq(X, y, **EVERY_OPTION))
    restored = jax.export.deserialize(jax.export.export(function)(X, y).serialize(vjp_order=1))
    assert_trees_close(restored.call(X, y), function(X, y), rtol=1e-6)


def test_an_eager_call_is_one_cached_program():
    X, y = data(3, 11, 2)
    names = []

    def record(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        lsq.lstsq(X, y, alpha=0.5, intercept=True)
        first = list(names)
        lsq.lstsq(X, y, alpha=0.7, intercept=True)
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
    assert "jit(lsq_xp)" in first
    assert len(first) <= 2  # the other tests the statuses
    assert names == first


def test_a_dropped_program_is_freed():
    from lsq_xp._backends.jax_ import transforms

    client = jax.devices()[0].client
    lsq.lstsq(*data(2, 13, 2))
    held = len(client.live_executables())
    assert transforms._compiled.cache_info().maxsize == transforms.MOST_PROGRAMS
    transforms._compiled.cache_clear()
    gc.collect()
    assert len(client.live_executables()) < held


@pytest.mark.parametrize("shape", [(30_011, 37), (37, 30_011)], ids=["tall", "wide"])
def test_a_long_design_in_blocks(shape):
    """Its length is prime, so there are odd rows. The reference is NumPy, and a difference."""
    rng = np.random.default_rng(0)
    X, y, w = rng.normal(size=shape) + 1, rng.normal(size=shape[0]), rng.uniform(1, 2, shape[0])
    y[5] = np.nan

    def fit(X, w):
        return lsq.lstsq(X, y, weights=w, alpha=0.1, intercept=True, nan_policy="omit")

    with jax.enable_x64(True):
        assert_allclose(jax.jit(fit)(X, w).coef, fit(X, w).coef, atol=1e-13)
        slope = jax.jit(jax.grad(lambda w: fit(jnp.asarray(X), w).intercept))(w)
    step = 1e-4 * rng.normal(size=w.shape)
    change = fit(X, w + step).intercept - fit(X, w - step).intercept
    assert_allclose(2 * np.asarray(slope) @ step, change, rtol=1e-4, atol=1e-13)
