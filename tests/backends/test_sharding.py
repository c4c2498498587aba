"""A sharded batch stays where it is, and sharded rows exchange only small matrices."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import needs

needs("jax")


@pytest.mark.parametrize("mesh", ["Auto", "Explicit"])
@pytest.mark.parametrize("sharded", ["batch", "rows"])
def test_on_four_devices(sharded, mesh):
    command = [sys.executable, "-m", "tests.backends.sharded", sharded, mesh]
    # Each device can hold a thread in a batched LAPACK call, and jaxlib then needs one to spare.
    threads = os.environ | {"PJRT_NPROC": "16"}
    done = subprocess.run(
        command,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=600,
        env=threads,
    )
    assert done.returncode == 0, done.stderr
