"""One table of backends, which nearly every test runs through."""

import importlib.util
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.libraries import LIBRARIES, library_named

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("LSQ_XP_EXAMPLES", "40")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def require(present, reason):
    """Skip without something that a developer may lack. CI must have it."""
    if not present:
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason, allow_module_level=True)


def needs(module):
    require(importlib.util.find_spec(module), f"{module} is not installed")
    return importlib.import_module(module)


@pytest.fixture(params=LIBRARIES)
def lib(request):
    """An array library, with double precision turned on."""
    library = library_named(request.param)
    require(library is not None, f"{request.param} is not installed")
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
