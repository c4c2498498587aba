"""One table of backends, which nearly every test runs through."""

import gc
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cuda import double
from tests.libraries import LIBRARIES, library_named

if importlib.util.find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=int(os.environ.get("LSQ_XP_EXAMPLES", "40")),
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--libraries", help="run only the tests of these, from tests/libraries.py: a,b"
    )
    parser.addoption("--part", default="1/1", help="run one part of the tests, as in 2/8")


def pytest_generate_tests(metafunc):
    if "lib" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("libraries")
        metafunc.parametrize("lib", chosen.split(",") if chosen else LIBRARIES, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("libraries"):
        items[:] = [item for item in items if "lib" in item.fixturenames]
    part, parts = map(int, config.getoption("part").split("/"))
    items[:] = items[part - 1 :: parts]


class Module(pytest.Module):
    """Skipped if it needs a package that is missing, so that pytest alone can run the rest."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            missing = error.__cause__
            if isinstance(missing, ModuleNotFoundError) and not missing.name.startswith(
                ("lsq_xp", "tests")
            ):
                require(False, f"{missing.name} is not installed")
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


def require(present, reason):
    """Skip without something that a developer may lack. CI must have it."""
    if not present:
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason, allow_module_level=True)


def needs(module):
    require(importlib.util.find_spec(module), f"{module} is not installed")
    return importlib.import_module(module)


@pytest.fixture
def lib(request):
    """An array library, with double precision turned on."""
    library = library_named(request.param)
    assert library or not request.config.getoption("libraries"), f"{request.param} is not installed"
    require(library, f"{request.param} is not installed")
    if library.name == "cupy-double":
        request.getfixturevalue("real_cupy_names")
    with library.double_precision():
        yield library


@pytest.fixture(scope="session")
def shared():
    """The folder of public reference data, beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    require((folder / "nist").is_dir(), "the NIST reference data are not in ../shared/nist")
    return folder


@pytest.fixture
def numpy():
    return library_named("numpy")


@pytest.fixture(scope="session")
def real_cupy_names():
    """After all tests on the stand-in, check what they asked of it against the real CuPy."""
    yield
    command = [sys.executable, "-m", "tests.cuda.wheel"]
    done = subprocess.run(
        command, input=json.dumps(list(double.USED)), text=True, capture_output=True,
        cwd=Path(__file__).parent.parent, env=os.environ | {"LD_PRELOAD": ""},
    )  # fmt: skip
    assert done.returncode == 0, done.stderr


@pytest.fixture(autouse=True, scope="session")
def _built_in_profiles(tmp_path_factory):
    """No test reads or replaces the calibration of whoever runs it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LSQ_XP_PROFILES", str(tmp_path_factory.mktemp("profiles")))
        yield


@pytest.fixture(autouse=True)
def _free_compiled_programs():
    """Each program that JAX keeps holds many memory maps, and Linux allows a process 65,530."""
    yield
    maps = Path("/proc/self/maps")
    if "jax" in sys.modules and maps.exists() and maps.read_bytes().count(b"\n") > 15_000:
        sys.modules["jax"].clear_caches()
        gc.collect()
