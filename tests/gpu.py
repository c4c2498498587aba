"""The whole check on a GPU: `python -m tests.gpu [folder]`.

It runs the tests on CuPy, JAX and PyTorch device arrays, then the GPU benchmarks, and saves both
reports in the folder under the card's name. Without a GPU it fails.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
PATHS = [
    "tests/cuda/test_kernel.py",
    "tests/solver",
    "tests/curves",
    "tests/nonlinear",
    *map(str, sorted(ROOT.glob("tests/test_*.py"))),
]
# Together they keep the run within eight minutes.
TEST_SECONDS, BENCHMARK_SECONDS, REPORT_SECONDS = 250, 200, 10
PROBE = "import cupy; print(cupy.cuda.runtime.getDeviceProperties(0)['name'].decode())"


def start(*arguments, report):
    # JAX would otherwise take most of the card's memory in every process.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "OMP_NUM_THREADS": "1"}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        *arguments,
    ]
    with report.open("a") as file:
        return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=file, stderr=file)


def passed(processes, seconds):
    deadline = time.monotonic() + seconds
    for process in processes:
        try:
            process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            print(f"stopped after {seconds} s: {' '.join(process.args[7:9])}")
            process.send_signal(signal.SIGINT)  # on which pytest still writes its reports
    deadline = time.monotonic() + REPORT_SECONDS
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        process.kill()
    return all(process.wait() == 0 for process in processes)


def main(folder="gpu-results"):
    probe = subprocess.run([sys.executable, "-c", PROBE], capture_output=True, text=True)
    if probe.returncode:
        return f"CuPy finds no GPU: {probe.stderr.strip().splitlines()[-1]}"
    card = re.sub(r"\W+", "-", probe.stdout.strip())
    Path(folder).mkdir(parents=True, exist_ok=True)
    tests, benchmarks, saved = (
        Path(folder, f"{card}-{name}").resolve()
        for name in ("tests.txt", "benchmarks.txt", "benchmarks.json")
    )
    for report in tests, benchmarks:
        report.write_text("")

    # Compiling is most of the time, so the tests are split among the cores, and JAX gets most.
    cores = len(os.sched_getaffinity(0))
    shares = {
        "jax-gpu": max(1, cores * 5 // 8),
        "cupy": max(1, cores // 4),
        "torch-gpu": max(1, cores // 8),
    }
    processes = [
        start(f"--libraries={library}", f"--part={part + 1}/{parts}", *PATHS, report=tests)
        for library, parts in shares.items()
        for part in range(parts)
    ]
    good = passed(processes, TEST_SECONDS)
    timing = start(
        "benchmarks/test_gpu.py",
        "--benchmark-quiet",
        f"--benchmark-json={saved}",
        report=benchmarks,
    )
    good &= passed([timing], BENCHMARK_SECONDS)
    print(tests.read_text()[-4000:], benchmarks.read_text()[-8000:], sep="\n")
    return None if good else f"the check failed on {card}: see {folder}"


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
