"""Timing, and the tables of ratios printed after a run."""

import statistics
import time
from collections import defaultdict

import pytest

collect_ignore = ["test_gpu.py"]  # `python -m tests.gpu` names it

# A table's columns: each is the least of the first entries over the second entry.
LIBRARIES = ["gelsd", "gelsy", "torch.linalg", "jnp.linalg", "lineax"]
SOLVE = {
    "library": (LIBRARIES, "numpy"),
    "bare": (["bare"], "numpy"),
    "torch/numpy": (["torch"], "numpy"),
    "jit:library": (["jnp.linalg", "lineax"], "jit"),
    "jit:bare": (["bare-jit"], "jit"),
    "eager/jit": (["eager"], "jit"),
}
GPU = {
    "library": ([*LIBRARIES, "cupy.linalg"], "cupy"),
    "bare": (["bare"], "cupy"),
    "of bandwidth": (["floor"], "cupy"),
    "torch/cupy": (["torch"], "cupy"),
    "jit/cupy": (["jit"], "cupy"),
}
RESULTS = defaultdict(lambda: defaultdict(dict))

# Long enough for the threads of the previous contender to stop spinning.
WARM_SECONDS = 0.15
TIMED_SECONDS = 0.2


@pytest.fixture
def record():
    def add(table, row, name, value):
        RESULTS[table][str(row)][name] = value

    return add


@pytest.fixture
def race(benchmark, record):
    """Time a call, warm, as one entry of a table's row. Return what it returns."""

    def run(table, row, name, call):
        start, calls = time.perf_counter(), 0
        while time.perf_counter() - start < WARM_SECONDS:
            call()
            calls += 1
        rounds = max(1, round(TIMED_SECONDS * calls / (time.perf_counter() - start)))
        benchmark.group = f"{table}: {row}"
        result = benchmark.pedantic(call, rounds=rounds)
        if benchmark.stats:
            record(table, row, name, benchmark.stats.stats.median * 1e3)
        return result

    return run


def _ratios(times, columns):
    ratios = {}
    for title, (rivals, own) in columns.items():
        present = [times[name] for name in rivals if name in times]
        if present and own in times:
            ratios[title] = min(present) / times[own]
    return ratios


def pytest_terminal_summary(terminalreporter):
    for table, rows in RESULTS.items():
        terminalreporter.section(table)
        found = defaultdict(list)
        for row, times in rows.items():
            first, *others = times
            plain = {f"{name}/{first}": ([name], first) for name in others}
            columns = SOLVE if "numpy" in times else GPU if "cupy" in times else plain
            ratios = _ratios(times, columns)
            own = [name for name in ("numpy", "cupy", "jit") if name in times] or [first]
            cells = [f"{name} {times[name]:8.3f}" for name in own] + [
                f"{t} {r:5.2f}" for t, r in ratios.items()
            ]
            terminalreporter.line(f"{row:38} " + "  ".join(cells))
            for title, ratio in ratios.items():
                found[title].append(ratio)
        for label, reduce in (
            ("geometric mean", statistics.geometric_mean),
            ("least", min),
            ("most", max),
        ):
            if len(rows) > 1 and found:
                terminalreporter.line(
                    f"{label:38} " + "  ".join(f"{t} {reduce(r):5.2f}" for t, r in found.items())
                )
