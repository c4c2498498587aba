"""The record that tells a kernel what to do, and how kernels are compiled and cached.

Arrays are described by address and strides, never by type. One compiled copy of a kernel thus takes
any shape, layout and precision, and no input is copied.
"""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numba
import numpy as np
from numba.extending import register_jitable

from lsq_xp._solver.limits import Limits

Job: TypeAlias = Any  # one record of JOB
Operand: TypeAlias = Any  # one record of OPERAND

# The strides, in bytes, are between problems, rows and columns. An address of 0 is an absent array.
OPERAND = np.dtype([(name, np.intp) for name in ("address", "problem", "row", "column", "item")])

OPERANDS = (
    "X",
    "y",
    "weights",
    "alpha",
    "coef",
    "intercept",
    "rank",
    "status",
    "norms",
    "totals",
    "square",
)
SIZES = ("rows", "columns", "targets", "pitch", "gram_pitch", "ahead", "ahead_y")
FLAGS = ("primal", "shared", "centre", "omit", "with_sums", "with_gram", "with_means", "with_coef")
# Work areas, as offsets in vectors from the start of a thread's scratch memory.
AREAS = (
    "panel", "gram", "lower", "inverse", "mean", "raw", "solution", "dual", "gradient", "half",
    "change", "residual", "diagonal", "common",
)  # fmt: skip

# Numba renews its cache only when the file of the entry point changes. A field named after all the
# compiled sources puts them into the signature, which is part of the cache key.
_PACKAGE = Path(__file__).parent.parent
_SOURCES = [*sorted(_PACKAGE.glob("_fused/*.py")), _PACKAGE / "_solver/limits.py"]
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:16]

JOB = np.dtype(
    [(name, OPERAND) for name in OPERANDS]
    + [(name, np.intp) for name in (*AREAS, *SIZES, *FLAGS, f"source_{_DIGEST}")]
    + [(name, np.float64) for name in Limits._fields]
)

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def routine(function: Callable[..., Any]) -> Any:
    """Let compiled code call a function. Unlike `njit`, it is not recompiled for each literal."""
    return register_jitable(**_OPTIONS)(function)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point. It releases the GIL and is cached on disk."""
    compiled = numba.njit(nogil=True, **_OPTIONS)(function)
    # Raised when neither the package's folder nor the user's cache folder can be written.
    with contextlib.suppress(RuntimeError):
        compiled.enable_caching()
    return compiled
