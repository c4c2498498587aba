"""Where the primal and the dual take equal time, measured and predicted, and the model's regret."""

import argparse
import importlib.util
import itertools
import json
import statistics
import subprocess
import sys
from pathlib import Path

import matplotlib.figure
import numpy as np

import lsq_xp as lsq
from lsq_xp._calibration import fastest

# Name: M, designs, sets of weights to a design, targets. The profiles were fitted to none of these.
CASES = {
    "M=300": (300, 1, 1, 1),
    "M=300, 3,000 targets": (300, 1, 1, 3_000),
    "M=24, 2,000 designs": (24, 2_000, 1, 1),
    "M=20, 4,000 sets of weights": (20, 1, 4_000, 1),
    "M=60, 400 sets of weights": (60, 1, 400, 1),
    "M=280, 24 sets of weights": (280, 1, 24, 1),
}
RATIOS = 0.6, 0.85, 1.05, 1.25, 1.5, 2
FORMS = "primal", "dual"
ROUNDS, SECONDS = 3, 0.05


def present():
    found = [name for name in ("numpy", "jax", "torch") if importlib.util.find_spec(name)]
    probe = subprocess.run([sys.executable, "-c", "import cupy; cupy.ones(1)"], capture_output=True)
    return found + ["cupy"] * (not probe.returncode)


def interface(library):
    """How to make the library's arrays, and how to prepare a function of them for timing."""
    module = importlib.import_module(library)
    if library == "jax":
        module.config.update("jax_enable_x64", True)
        module.clear_caches()
        return module.numpy.asarray, module.jit
    if library == "torch" and module.cuda.is_available():
        return lambda a: module.asarray(a, device="cuda"), lambda f: f
    return module.asarray, lambda f: f


def measure(library, case, dtype, ratio):
    columns, designs, sharers, targets = CASES[case]
    rows, rng = round(ratio * columns), np.random.default_rng(0)
    array, prepare = interface(library)
    X = array(rng.standard_normal((designs, rows, columns), dtype))
    y = array(rng.standard_normal((designs, rows, targets), dtype))
    weights = array(rng.random((sharers, rows), dtype) + 0.5) if sharers > 1 else None
    alpha = rows / 4

    def solver(method):
        def solve(X, y, weights):
            return lsq.lstsq(X, y, weights=weights, alpha=alpha, method=method).coef

        function = prepare(solve)
        return lambda: float(function(X, y, weights)[-1, -1, -1])  # reading it waits for it

    calls = {form: solver(form) for form in FORMS}
    np.testing.assert_allclose(calls["primal"](), calls["dual"](), atol=1e3 * np.finfo(dtype).eps)
    # The forms take turns, so that a slow moment of the machine does not fall on one alone.
    turns = [[fastest(calls[form], SECONDS) for form in FORMS] for _ in range(ROUNDS)]
    plan = lsq.plan(X, y, weights=weights, alpha=alpha)
    return {
        "ratio": rows / columns,
        "measured": dict(zip(FORMS, np.min(turns, axis=0).tolist(), strict=True)),
        "predicted": dict(plan.seconds),
        "chosen": plan.method,
    }


def advantage(points, kind):
    return [point[kind]["primal"] / point[kind]["dual"] for point in points]


def crossover(points, kind):
    """The N / M past which the primal stays ahead, or `None` if that is outside the sweep."""
    ratios, gains = np.log([point["ratio"] for point in points]), np.log(advantage(points, kind))
    (behind,) = np.nonzero(gains > 0)
    if not len(behind) or behind[-1] == len(points) - 1:
        return None
    pair = [behind[-1] + 1, behind[-1]]
    return float(np.exp(np.interp(0, gains[pair], ratios[pair])))


def regrets(sweeps):
    """For each library: the time of the form that a rule picks, over that of the faster."""
    rules = {
        "model": lambda point: point["chosen"],
        "tall-or-wide": lambda point: "primal" if point["ratio"] >= 1 else "dual",
    }
    found = {}
    for sweep, (name, rule) in itertools.product(sweeps, rules.items()):
        found.setdefault(f"{sweep['library']}, {name}", []).extend(
            p["measured"][rule(p)] / min(p["measured"].values()) for p in sweep["points"]
        )
    return {name: {"mean": statistics.mean(r), "worst": max(r)} for name, r in found.items()}


def label(sweep):
    return f"{sweep['library']} {sweep['dtype']} {sweep['case']}"


def report(result, earlier=None):
    before = {label(sweep): sweep["measured"] for sweep in earlier["sweeps"]} if earlier else {}
    lines = [
        f"{'crossover, N / M':46}{'measured':>10}{'predicted':>10}" + "     moved" * bool(earlier)
    ]
    for sweep in result["sweeps"]:
        cells = [f"{sweep[k]:.2f}" if sweep[k] else "outside" for k in ("measured", "predicted")]
        if earlier:
            old, new = before.get(label(sweep)), sweep["measured"]
            cells.append(f"{new / old - 1:+.0%}" if old and new else "-")
        lines.append(f"{label(sweep):46}" + "".join(f"{cell:>10}" for cell in cells))
    lines.append(f"\n{'regret':46}{'mean':>10}{'worst':>10}")
    lines += [f"{k:46}{r['mean']:10.3f}{r['worst']:10.2f}" for k, r in result["regret"].items()]
    return "\n".join(lines)


def draw(sweeps, path):
    libraries, cases = (list(dict.fromkeys(s[k] for s in sweeps)) for k in ("library", "case"))
    figure = matplotlib.figure.Figure(
        (2.3 * len(cases) + 1, 2.2 * len(libraries) + 1), layout="constrained"
    )
    grid = figure.subplots(len(libraries), len(cases), sharex=True, sharey=True, squeeze=False)
    for sweep in sweeps:
        axes = grid[libraries.index(sweep["library"]), cases.index(sweep["case"])]
        colour, ratios = (
            f"C{int(sweep['dtype'] == 'float32')}",
            [p["ratio"] for p in sweep["points"]],
        )
        for kind, style in ("measured", "o"), ("predicted", "-"):
            values, name = advantage(sweep["points"], kind), f"{sweep['dtype']}, {kind}"
            axes.loglog(ratios, values, style, color=colour, markersize=4, label=name)
    for axes in grid.flat:
        axes.axhline(1, color="grey", linewidth=0.6)
        axes.axvline(1, color="grey", linewidth=0.6)
        axes.set_xticks([0.6, 1, 1.5, 2], ["0.6", "1", "1.5", "2"])
        axes.set_yticks([0.3, 1, 3, 10], ["0.3", "1", "3", "10"])
        axes.minorticks_off()
    for axes, case in zip(grid[0], cases, strict=True):
        axes.set_title(case, fontsize=9)
    for axes, library in zip(grid[:, 0], libraries, strict=True):
        axes.set_ylabel(library)
    figure.supxlabel("N / M")
    figure.supylabel("primal time / dual time")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser("nox -s crossover --", description=__doc__)
    parser.add_argument(
        "--output", type=Path, default="crossover.json", help="a PNG goes beside it"
    )
    parser.add_argument("--compare", type=Path, help="an earlier output")
    parser.add_argument("--libraries", nargs="+", help="by default, all that are present")
    parser.add_argument("--quick", action="store_true", help="one sweep, to see that it works")
    options = parser.parse_args()
    earlier = json.loads(options.compare.read_text()) if options.compare else None
    jobs = list(itertools.product(options.libraries or present(), CASES, ["float64", "float32"]))
    sweeps = []
    for library, case, dtype in jobs[:1] if options.quick else jobs:
        points = [measure(library, case, dtype, ratio) for ratio in RATIOS]
        found = {kind: crossover(points, kind) for kind in ("measured", "predicted")}
        sweeps.append({"library": library, "case": case, "dtype": dtype, **found, "points": points})
        print(label(sweeps[-1]), file=sys.stderr)
    result = {"sweeps": sweeps, "regret": regrets(sweeps)}
    options.output.write_text(json.dumps(result, indent=1))
    draw(sweeps, options.output.with_suffix(".png"))
    print(report(result, earlier))


if __name__ == "__main__":
    main()
