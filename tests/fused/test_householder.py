"""The QR kernel, against what defines a QR factorisation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from lsq_xp._fused.householder_driver import qr

EPS = np.finfo(float).eps
LAYOUTS = np.asarray, np.asfortranarray, lambda a: np.repeat(a, 2, -1)[..., ::-1, ::2]


@given(st.integers(0, 2**32), st.integers(1, 21), st.integers(0, 150), st.sampled_from(LAYOUTS))
def test_any_shape_layout_and_units(seed, columns, spare, layout):
    rng = np.random.default_rng(seed)
    units = 10.0 ** rng.integers(-290, 290, columns)
    a = rng.normal(size=(2, 3, columns + spare, columns))
    a[0, 0, :, rng.integers(columns)] = 0
    a[0, 1, :, -1] = a[0, 1, :, 0]
    a = layout(a * units)
    q, r = qr(a, 2, basis=True)
    assert_allclose(q @ (r / units), a / units, atol=100 * EPS)
    assert_allclose(q.mT @ q, np.broadcast_to(np.eye(columns), r.shape), atol=20 * EPS)
    assert_array_equal(r, np.triu(r))
    assert_array_equal(qr(a, 1, basis=False)[1], r)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_bad_data_shows_and_stays_in_its_matrix(bad):
    a = np.random.default_rng(0).normal(size=(3, 30, 6))
    clean = qr(a, 1, basis=True)
    a[1, 29, 5] = bad
    spoilt = qr(a, 1, basis=True)
    assert not np.isfinite(spoilt[1][1]).all()
    for before, after in zip(clean, spoilt, strict=True):
        assert_array_equal(after[::2], before[::2])


@pytest.mark.parametrize("shape", [(512, 4), (700, 60), (1_800, 150)])
def test_dummies_are_dependent_well_within_the_cutoff(shape):
    rows, levels = shape
    dummies = np.eye(levels)[np.random.default_rng(0).permutation(rows) % levels]
    a = np.column_stack([np.full(rows, 0.1), dummies])
    values = np.linalg.svd(qr(a / np.linalg.norm(a, axis=0), 1, basis=False)[1], compute_uv=False)
    assert values[-1] < 4 * EPS * values[0]
