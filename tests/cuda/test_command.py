"""The command for a real GPU, where there is none."""

import os
import subprocess
import sys
from pathlib import Path


def test_it_fails_and_does_not_skip(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu", tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "CuPy finds no GPU" in done.stderr
