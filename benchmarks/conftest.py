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
    "of floor": (["floor"], "numpy"),
    "torch/numpy": (["torch"], "numpy"),
    "jit:library": (["jnp.linalg", "lineax"], "jit"),
    "jit:bare": (["bare-jit"], "jit"),
    "eager/jit": (["eager"], "jit"),
    "peer": (["peer"], "numpy"),
    "jit:peer": (["peer"], "jit"),
    "jit:optimistix": (["optimistix"], "jit"),
}
GPU = {
    "library": ([*LIBRARIES, "cupy.linalg"], "cupy"),
    "bare": (["bare"], "cupy"),
    "of bandwidth": (["floor"], "cupy"),
    "torch/cupy": (["torch"], "cupy"),
    "jit/cupy": (["jit"], "cupy"),
}
SUMMARIES = {"geometric mean": statistics.geometric_mean, "least": min, "most": max}
RESULTS = defaultdict(lambda: defaultdict(dict))

# Long enough for the threads of the previous contender to stop spinning.
WARM_SECONDS = 0.15
TIMED_SECONDS = 0.2


def shape(text):
    lengths = tuple(map(int, text.split("x")))
    if len(lengths) not in (2, 3) or min(lengths) < 1:
        raise ValueError(text)
    return lengths


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="two small shapes, to see that it works")
    parser.addoption(
        "--shape", type=shape, action="append", help="time lstsq on NxM or BxNxM alone; may repeat"
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick") or config.getoption("shape"):
        items[:] = [item for item in items if item.originalname == "test_solve"]


@pytest.fixture
def record():
    def add(table, row, name, value):
        RESULTS[table][str(row)][name] = value

    return add


@pytest.fixture
def race(benchmark, record):
    """Time a call, warm, as one entry of a table's row. Return what it returns."""

    def run(table, row, name, call, scale=1):
        start, calls = time.perf_counter(), 0
        while time.perf_counter() - start < WARM_SECONDS:
            call()
            calls += 1
        rounds = max(1, round(TIMED_SECONDS * calls / (time.perf_counter() - start)))
        benchmark.group = f"{table}: {row}"
        result = benchmark.pedantic(call, rounds=rounds)
        if benchmark.stats:
            record(table, row, name, benchmark.stats.stats.median * 1e3 * scale)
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
        cells = {}
        for row, times in rows.items():
            first, *others = times
            plain = {f"{name}/{first}": ([name], first) for name in others}
            columns = SOLVE if "numpy" in times else GPU if "cupy" in times else plain
            own = [name for name in ("numpy", "cupy", "jit") if name in times] or [first]
            cells[row] = {name: times[name] for name in own}, _ratios(times, columns)
        ratios = [own for _, own in cells.values()]
        titles = list(dict.fromkeys(t for parts in cells.values() for part in parts for t in part))
        if len(rows) > 1 and any(ratios):
            for label, reduce in SUMMARIES.items():
                found = {t: [own[t] for own in ratios if t in own] for t in titles}
                cells[label] = {}, {t: reduce(values) for t, values in found.items() if values}
        widths = [max(len(title), 8) + 2 for title in titles]
        terminalreporter.section(table)
        terminalreporter.line(" " * 40 + "".join(map(str.rjust, titles, widths)))
        for row, (times, own) in cells.items():
            texts = [f"{(times | own)[t]:.2f}" if t in times | own else "" for t in titles]
            terminalreporter.line(f"{row:40}" + "".join(map(str.rjust, texts, widths)))
