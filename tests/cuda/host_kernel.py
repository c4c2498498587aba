"""`cupy.RawKernel` on the host: the same source, built by g++ with the address sanitizer."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

HEADER = Path(__file__).with_name("emulate.hpp")
FLAGS = ["-std=c++20", "-O1", "-g", "-shared", "-fPIC", "-fsanitize=address", "-fno-gnu-unique"]
MOST_SHARED_BYTES = 48 * 2**10


class RawKernel:
    launches = 0
    reversed = False  # the order in which warps, and their threads, take turns

    def __init__(self, code, name):
        assert "libasan" in os.environ.get("LD_PRELOAD", ""), "run these tests by `nox -s cuda`"
        text = f"{HEADER.read_text()}\n{code}\nEXPORT({name})\n"
        digest = hashlib.sha256(f"{FLAGS}{text}".encode()).hexdigest()[:24]
        built = Path(tempfile.gettempdir()) / f"lsq_xp_kernel_{os.getuid()}_{digest}.so"
        if not built.exists():
            own = built.with_suffix(f".{os.getpid()}")
            environment = os.environ | {"LD_PRELOAD": ""}
            subprocess.run(
                ["g++", *FLAGS, "-x", "c++", "-", "-o", own],
                input=text,
                text=True,
                check=True,
                env=environment,
            )
            own.replace(built)
        self.library = ctypes.CDLL(built)
        self.library.signature.restype = ctypes.c_char_p

    def __call__(self, grid, block, args, *, shared_mem=0):
        """Unlike CuPy's, it checks the count and the types of the arguments."""
        (blocks,), (threads,) = grid, block
        assert 0 < blocks < 2**31
        assert (threads % 32, threads <= 1024, shared_mem <= MOST_SHARED_BYTES) == (0, True, True)
        values = []
        for kind, argument in zip(self.library.signature().decode().split(), args, strict=True):
            if not kind.endswith("*"):
                assert isinstance(argument, np.generic), f"{argument!r} is passed for {kind}"
                assert argument.dtype == kind, f"{argument.dtype} is passed for {kind}"
                values.append(np.array(argument))
            elif isinstance(argument, np.generic):
                assert (argument, argument.itemsize) == (0, 8), (
                    "only a null pointer may be a number"
                )
                values.append(np.array(argument))
            else:
                assert argument.dtype == kind[:-1], f"{argument.dtype}* is passed for {kind}"
                values.append(np.array(argument.on_current_device().ctypes.data, np.uint64))
        pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        RawKernel.launches += 1
        self.library.launch(blocks, threads, shared_mem, pointers, self.reversed)
