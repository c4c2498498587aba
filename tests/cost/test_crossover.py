"""The arithmetic of the crossover report."""

import pytest

from benchmarks import crossover


def sweep(at, chosen="primal"):
    times = [{"primal": at, "dual": ratio} for ratio in crossover.RATIOS]
    points = [{"ratio": t["dual"], "measured": t, "predicted": t, "chosen": chosen} for t in times]
    found = dict.fromkeys(["measured", "predicted"], crossover.crossover(points, "measured"))
    return {"library": "numpy", "case": "a", "dtype": "float64", "points": points, **found}


def test_the_crossover_its_move_and_the_regret(tmp_path):
    assert sweep(1.4)["measured"] == pytest.approx(1.4)
    assert sweep(3)["measured"] is sweep(0.5)["measured"] is None
    regret = crossover.regrets([sweep(1.4)])
    assert regret["numpy, model"]["worst"] == pytest.approx(1.4 / 0.6)
    assert regret["numpy, tall-or-wide"]["worst"] == pytest.approx(1.4 / 1.05)
    assert "+40%" in crossover.report(
        {"sweeps": [sweep(1.4)], "regret": regret}, {"sweeps": [sweep(1)]}
    )
    crossover.draw([sweep(1.4)], tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
