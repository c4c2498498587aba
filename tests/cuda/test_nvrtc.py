"""Every specialisation of the kernel compiles for real devices, and keeps to its registers."""

import re

import pytest
from cuda.bindings import nvrtc

from lsq_xp._cuda.source import MOST_COLUMNS, arrange, source


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("bits", [32, 64])
@pytest.mark.parametrize("columns", range(1, MOST_COLUMNS + 1))
def test_no_spills(columns, bits, architecture):
    assert arrange(bits, columns, columns, 1) is not None, "the dispatcher never uses this one"
    _, program = nvrtc.nvrtcCreateProgram(source(bits, columns).encode(), b"gram.cu", 0, [], [])
    # CuPy adds the second option. With its cache on, NVRTC would report nothing the second time.
    options = [
        f"--gpu-architecture={architecture}".encode(),
        b"-ftz=true",
        b"--ptxas-options=-v",
        b"--no-cache",
    ]
    (error,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    assert error == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    counts = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log.decode())
    assert set(counts) == {"0"}, log.decode()
