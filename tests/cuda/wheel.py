"""Checks names and keywords, read as JSON from standard input, against the installed CuPy."""

import ast
import functools
import inspect
import json
import sys
from pathlib import Path

import cupy
import cupyx


def from_source(name):
    """A stub of a function of `cupyx.scipy.linalg`, which cannot be imported without cuBLAS."""
    folder = Path(cupyx.__file__).parent / "scipy" / "linalg"
    assert f"import {name}" in (folder / "__init__.py").read_text()
    nodes = ast.parse((folder / f"_{name}.py").read_text()).body
    (found,) = (node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == name)
    return eval(f"lambda {ast.unparse(found.args)}: None")


def check(dotted, positional, keywords):
    root, *path = dotted.split(".")
    if dotted.startswith("cupyx.scipy.linalg."):
        found = from_source(path[-1])
    else:
        found = functools.reduce(getattr, path, {"cupy": cupy, "cupyx": cupyx}[root])
    if isinstance(found, cupy.ufunc):
        assert (positional, keywords) == (found.nin, [])
    elif found is cupy.RawKernel:
        assert (positional, keywords) == (2, [])
        assert "(str code, str name," in found.__doc__
        assert "(self, grid, block, args, \\*, shared_mem=0)" in found.__call__.__doc__
    elif found is cupy.cuda.runtime.getDeviceProperties:  # compiled, with no signature
        assert (positional, keywords) == (1, [])
        assert "(int device)" in found.__doc__
    elif positional is not None:
        inspect.signature(found).bind(*range(positional), **dict.fromkeys(keywords))


if __name__ == "__main__":
    wrong = []
    for use in json.load(sys.stdin):
        try:
            check(*use)
        except (AssertionError, AttributeError, TypeError, ValueError) as error:
            wrong.append(f"{use}: {error!r}")
    sys.exit("\n".join(wrong) or None)
