"""Time each job beside its fastest peer and its floor, and list the worst gaps."""

import argparse
import json
import re
import statistics
import time
import tracemalloc
import warnings
import zlib
from functools import partial
from pathlib import Path

import jax
import numpy as np
import torch

from benchmarks.sweep import curves, linear, models
from benchmarks.sweep.job import Draw
from benchmarks.workloads import floor_seconds

JOBS = linear.JOBS | curves.JOBS | models.JOBS | models.NUMPY_JOBS
INTERFACES = "numpy", "torch", "jit", "eager"
# Long enough for the threads of the previous contender to stop spinning.
WARM_SECONDS, TIMED_SECONDS = 0.1, 0.1
COLUMNS = {
    "ms": ">9.2f", "peer": ">11", "ratio": ">8.2f", "of floor": ">9.2f", "first, s": ">9.2f",
    "memory": ">8.1f", "growth": ">8.1f",
}  # fmt: skip


def timed(call):
    """The result, the seconds of the first call, and the median of warm ones."""
    times, warm = [], []
    while not warm or sum(warm) < TIMED_SECONDS:
        start = time.perf_counter()
        result = call()
        (warm if sum(times) > WARM_SECONDS else times).append(time.perf_counter() - start)
    return np.asarray(result), times[0], statistics.median(warm)


def through(interface, function, arrays):
    if interface in ("numpy", "torch"):
        return partial(
            function, *map(torch.from_numpy if interface == "torch" else np.asarray, arrays)
        )
    function, arrays = jax.jit(function) if interface == "jit" else function, jax.device_put(arrays)
    return lambda: jax.block_until_ready(function(*arrays))


def race(interface, peers, arrays, agrees):
    """The seconds and the name of the fastest peer, of those that are right if any is."""
    found = {name: timed(through(interface, peer, arrays)) for name, peer in peers.items()}
    name = min(found, key=lambda name: (not agrees(found[name][0]), found[name][2]))
    return found[name][2], name


def peak_bytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def measure(name, seed, interfaces):
    key = seed, zlib.crc32(name.encode())
    dtype = ("float64", "float32")[sum(key) % 2]  # so two seeds in a row cover both
    job = JOBS[name](Draw(key, dtype))
    size = sum(array.nbytes for array in job.arrays)
    floor = floor_seconds(size, job.products, np.dtype(dtype).itemsize)
    jax.config.update("jax_enable_x64", dtype == "float64")
    wide = (array.astype(np.promote_types(array.dtype, float)) for array in job.arrays)
    right = next(iter(job.peers.values()))(*wide)

    def agrees(found):
        error = np.linalg.norm(found[: len(right)] - right) / np.linalg.norm(right)
        return bool(error <= job.tolerance * np.finfo(dtype).eps)

    seconds, peer = race("numpy", job.peers, job.arrays, agrees)
    rival = seconds / job.share, peer
    for interface in interfaces:
        if interface != "numpy" and name in models.NUMPY_JOBS:
            continue
        if interface in ("jit", "eager") and job.jax_peers and rival[1] not in job.jax_peers:
            rival = race("jit", job.jax_peers, job.arrays, agrees)
        call = through(interface, job.ours, job.arrays)
        found, first, seconds = timed(call)
        row = {
            "job": name, "interface": interface, "shape": "x".join(map(str, job.shape)),
            "dtype": dtype, "ms": 1e3 * seconds, "peer": rival[1], "ratio": rival[0] / seconds,
            "of floor": floor / seconds, "first, s": first, "agrees": agrees(found),
        }  # fmt: skip
        if interface == "numpy" and "small" not in name:
            row["memory"] = peak_bytes(call) / (size + found.nbytes)
            tenth = JOBS[name](Draw(key, dtype, 0.1))
            ratio = size / sum(array.nbytes for array in tenth.arrays)
            if ratio > 5:
                row["growth"] = 10 / ratio * seconds / timed(partial(tenth.ours, *tenth.arrays))[2]
        yield row
    jax.clear_caches()


def line(row):
    cells = (
        format(row[title], style) if title in row else format("", style.partition(".")[0])
        for title, style in COLUMNS.items()
    )
    head = f"{row['job']:38}{row['interface']:6}{row['shape']:>16} {row['dtype'][5:]}"
    return head + "".join(cells) + "  DISAGREES" * (not row["agrees"])


def report(rows):
    print("\nRatios to the fastest peer: count, geometric mean, least, how many are under 2")
    groups = {}
    for row in rows:
        size = "small" if "small" in row["job"] else "large"
        groups.setdefault((size, row["job"].split(",")[0], row["interface"]), []).append(
            row["ratio"]
        )
    for (size, function, interface), own in sorted(groups.items()):
        print(
            f"{size:6}{function:18}{interface:6}{len(own):4}{statistics.geometric_mean(own):8.2f}"
            f"{min(own):8.2f}{sum(ratio < 2 for ratio in own):4}"
        )
    print("\nThe worst large jobs")
    large = sorted((row for row in rows if "small" not in row["job"]), key=lambda row: row["ratio"])
    print(*map(line, large[:20]), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a regular expression for job names")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--through", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--save", type=Path, help="write the rows here, as JSON")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    interfaces, rows = [name for name in INTERFACES if name in options.through], []
    print(" " * 63 + "".join(format(t, s.partition(".")[0]) for t, s in COLUMNS.items()))
    for name in filter(re.compile(options.only).search, JOBS):
        for row in measure(name, options.seed, interfaces):
            print(line(row), flush=True)
            rows.append(row)
    report(rows)
    if options.save:
        options.save.write_text(json.dumps(rows))
    raise SystemExit(not all(row["agrees"] for row in rows))


if __name__ == "__main__":
    main()
