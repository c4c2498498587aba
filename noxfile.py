"""The project's checks. Each session installs what it needs."""

import os
import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["lint", "tests"]
nox.options.reuse_existing_virtualenvs = True

PROJECT = nox.project.load_toml("pyproject.toml")
ROOT = Path(__file__).parent
# The version that the figures in the docs were measured with.
TORCH = "torch==2.13.0"
PARALLEL = "-n", "auto", "--timeout=900"


def group(*names):
    return nox.project.dependency_groups(PROJECT, *names)


@nox.session
def lint(session):
    """ruff on all code, and mypy on the source."""
    session.install("-e", ".", *group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")


@nox.session
def tests(session):
    """The test suite on NumPy, array-api-strict, PyTorch and JAX."""
    session.install("-e", ".[jax]", TORCH, *group("test"))
    session.run("pytest", *PARALLEL, *session.posargs)


@nox.session(python="3.12")
def newest(session):
    """JAX's transformations and the known answers on the newest JAX, for Python 3.12."""
    session.install("--upgrade", "-e", ".", "jax", "numpy", *group("test"))
    paths = "tests/backends/test_jax.py", "tests/backends/test_sharding.py", "tests/test_cases.py"
    chosen = "not (torch or strict)"
    session.run("pytest", *PARALLEL, "-k", chosen, *paths, *session.posargs)


@nox.session
def cuda(session):
    """The CUDA kernel and the CuPy backend, checked without a GPU. It needs g++ on Linux."""
    session.install("-e", ".", *group("test", "cuda"))
    session.run("pytest", *PARALLEL, "tests/cuda/test_nvrtc.py", "tests/cuda/test_command.py")
    libraries = [
        session.run("g++", f"-print-file-name={name}", external=True, silent=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    sanitizer = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    folders = "tests/solver", "tests/curves", "tests/nonlinear"
    # Importing Dask loads the real CuPy, in place of the stand-in.
    files = [str(path) for path in ROOT.glob("tests/test_*.py") if path.stem != "test_dask"]
    paths = "tests/cuda/test_kernel.py", *files, *folders
    session.run(
        "pytest", *PARALLEL, "--libraries=cupy-double", *paths, *session.posargs, env=sanitizer
    )


@nox.session(reuse_venv=False)
def package(session):
    """Install from a wheel and from a git URL, and run the example outside the checkout."""
    with tempfile.TemporaryDirectory() as folder:
        session.run("pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, ".")
        for source in *map(str, Path(folder).glob("*.whl")), f"git+{ROOT.as_uri()}":
            session.install(source)
            with session.chdir(folder):
                session.run("python", str(ROOT / "examples" / "batch_fit.py"))
            session.run("pip", "uninstall", "--quiet", "--yes", "lsq-xp")


BENCHMARK = "pytest", "--benchmark-quiet", "--benchmark-columns=median,rounds"
# With fewer threads, peers that make batched LAPACK calls side by side deadlock.
JAX_THREADS = {"PJRT_NPROC": str(max(4, os.cpu_count()))}


@nox.session
def bench(session):
    """The benchmarks. Arguments after -- go to pytest, such as --quick or --shape=5000x40x6."""
    session.install("-e", ".[jax]", TORCH, *group("bench"))
    session.run(*BENCHMARK, "benchmarks", "--ignore=benchmarks/test_gradient.py", *session.posargs)


@nox.session
def gradient(session):
    """The benchmark of JAX gradients."""
    session.install("-e", ".[jax]", TORCH, *group("bench"))
    session.run(*BENCHMARK, "benchmarks/test_gradient.py", *session.posargs, env=JAX_THREADS)


@nox.session
def sweep(session):
    """Every function and interface on random shapes. Arguments after -- narrow it: see --help."""
    session.install("-e", ".[jax]", TORCH, *group("bench"))
    session.run("python", "-m", "benchmarks.sweep", *session.posargs, env=JAX_THREADS)


@nox.session
def crossover(session):
    """Sweep N / M for the crossover of the two forms. Pass --compare with an earlier result."""
    session.install("-e", ".[jax]", TORCH, "matplotlib")
    session.run("python", "-m", "benchmarks.crossover", *session.posargs)
