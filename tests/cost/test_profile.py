"""Calibration, and the file that it saves."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lsq_xp as lsq
from lsq_xp import __main__, _calibration
from lsq_xp._backends.base import CPU
from lsq_xp._cost import profile
from lsq_xp._cost.built_in import BUILT_IN
from lsq_xp._cost.work import Work

FIRST_VERSION = (Path(__file__).parent / "profile-v1.json").read_text()
X, Y = np.arange(120.0).reshape(2, 20, 3) ** 2 % 7, np.ones((2, 20))


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    """Where NumPy's profile is, in a program that has not read it yet."""
    monkeypatch.setenv("LSQ_XP_PROFILES", str(tmp_path))
    monkeypatch.setattr(_calibration, "TRIAL_SECONDS", 0.0)
    monkeypatch.setattr(
        _calibration, "TRIALS", [_calibration.Trial("blocks", "primal", 1, 1, 90, 9)]
    )
    with mock.patch.dict(profile.ACTIVE, clear=True):
        yield profile.path("numpy", CPU)


def test_nothing_calibrates_unasked(file):
    assert lsq.lstsq(X, Y).ok.all()
    assert "built in" in lsq.plan(X, Y).profile.source
    assert not list(file.parent.iterdir())


def test_calibration_takes_effect_and_is_found_again(lib, file, capsys):
    like = lib.array(X)
    before = lsq.plan(like, lib.array(Y))
    made = lsq.calibrate(like)
    assert "100%" in capsys.readouterr().err
    assert made.measured
    assert lsq.plan(like, lib.array(Y)).profile is made is not before.profile
    profile.ACTIVE.clear()
    assert lsq.plan(like, lib.array(Y)).profile.prices == made.prices
    assert [path.suffix for path in file.parent.iterdir()] == [".json"]


def test_the_command_runs_every_trial(file, monkeypatch, capsys):
    monkeypatch.setattr(_calibration, "TRIALS", EVERY_TRIAL)
    __main__.main(["calibrate"])
    assert str(file) in capsys.readouterr().out
    assert all(price > 0 for price in json.loads(file.read_text())["prices"].values())


EVERY_TRIAL = _calibration.TRIALS


def test_the_fit_recovers_known_prices():
    rng, prior = np.random.default_rng(0), BUILT_IN["numpy", "cpu"][2]
    true = Work(*(np.array(prior) * 5 * rng.uniform(0.5, 2, len(prior))))
    counts = rng.random((400, len(prior))) ** 8 / prior
    counts[:, Work._fields.index("kernel_start")] = 0
    found = _calibration.fit_prices([(Work(*row), row @ true) for row in counts], prior)
    assert_allclose(found, true._replace(kernel_start=prior.kernel_start), rtol=0.05)


def test_the_first_version_of_the_file_opens(file):
    file.write_text(FIRST_VERSION)
    assert lsq.plan(X, Y).profile.prices._asdict() == json.loads(FIRST_VERSION)["prices"]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        "\udcff",
        FIRST_VERSION[:200],
        FIRST_VERSION.replace('"version": 1', '"version": 2'),
        FIRST_VERSION.replace('"gram"', '"other"'),
        *(FIRST_VERSION.replace("1e-06", price) for price in ("NaN", "-1", '"fast"', "0")),
    ],
    ids=range(10),
)
def test_a_damaged_profile_gets_one_warning(file, text):
    file.write_text(text, errors="surrogateescape")
    with pytest.warns(UserWarning, match="cannot be used.*python -m lsq_xp calibrate") as warned:
        fits = [lsq.lstsq(X, Y), lsq.lstsq(X, Y)]
    assert len(warned) == 1
    assert fits[0].ok.all()
    assert "built in" in lsq.plan(X, Y).profile.source


def test_a_failed_save_leaves_the_old_file_whole(file):
    file.write_text(FIRST_VERSION)
    with (
        mock.patch.object(Path, "replace", side_effect=OSError("disk full")),
        pytest.raises(OSError, match="disk full"),
    ):
        lsq.calibrate()
    assert list(file.parent.iterdir()) == [file]
    assert file.read_text() == FIRST_VERSION
