"""`lstsq` on Dask arrays: mapped over the batch, reduced over rows, or dual over columns."""

import dataclasses
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import dask.array as da
import numpy as np

from lsq_xp import _checks, _summary
from lsq_xp._call import check_shapes, read_alpha
from lsq_xp._checks import quietly
from lsq_xp._dask.blocks import Operand, as_arrays, each_block, lazy, tiny
from lsq_xp._inputs import Arguments
from lsq_xp._prediction import predict_linear
from lsq_xp._problem import Array, natural_method
from lsq_xp._results import LinearFit
from lsq_xp._solver.householder import long_qr

# The results that meet in one task of a tree.
FAN_IN = 8
# A chunk of columns is this many times as wide as it is tall, or more, so that reducing it pays.
ASPECT = 2


def _operands(X: Any, y: Any, weights: Any, alpha: Any = 0.0) -> dict[str, Operand]:
    _checks.given(X=X, y=y)
    plain = isinstance(read_alpha(alpha), float | None)
    named = {"X": X, "y": y, "weights": weights, "alpha": None if plain else alpha}
    arrays = {name: lazy(name, value) for name, value in named.items() if value is not None}
    shapes = {name: np.broadcast_to(0.0, array.shape) for name, array in arrays.items()}
    many, _ = check_shapes(Arguments(**shapes))
    cores = {"X": "nm", "y": "nk" if many else "n", "weights": "n", "alpha": ""}
    return {name: Operand(array, cores[name]) for name, array in arrays.items()}


def _total(parts: Any, **_: Any) -> Any:
    return reduce(operator.add, parts) if isinstance(parts, list) else parts


def _summaries(operands: dict[str, Operand], nan_policy: str) -> da.Array:
    """For each block of the batch, the sum of the summaries of its chunks of rows."""
    data = {name: own for name, own in operands.items() if name != "alpha"}
    parts = each_block(partial(_summary.summarize, nan_policy=nan_policy), data, "n")
    meta = np.empty((0,) * (parts.ndim - 1), object)
    return da.reduction(
        parts, _total, _total, axis=-1, dtype=object, split_every=FAN_IN, concatenate=False,
        meta=meta, name="lsq-sum",
    )  # fmt: skip


def summarize(
    function: Callable[..., Any], X: Any, y: Any, weights: Any = None, nan_policy: str = "propagate"
) -> Any:
    """A `dask.delayed` summary. It is small, so the batch is made one chunk."""
    operands = _operands(X, y, weights)
    quietly(function, **tiny(operands, n=1), nan_policy=nan_policy)
    whole = {
        n: Operand(a.rechunk(dict.fromkeys(range(a.ndim - len(c)), -1)), c)
        for n, (a, c) in operands.items()
    }
    return _summaries(whole, nan_policy).to_delayed().item()


def _solved(options: dict[str, Any], summary: Any, **alpha: Any) -> LinearFit:
    return summary.solve(**options, **alpha)


def lstsq(
    function: Callable[..., LinearFit], X: Any, y: Any, weights: Any = None, **options: Any
) -> LinearFit:
    operands = _operands(X, y, weights, options.get("alpha", 0.0))
    if "alpha" in operands:
        del options["alpha"]
    solve, X = partial(function, **options), operands["X"].array
    rows, columns = X.shape[-2:]
    example = quietly(solve, **tiny(operands, n=1), method="auto")
    method = options.get("method", "auto")
    _checks.one_of("method", method, "auto", "primal", "dual")
    example = dataclasses.replace(
        example, method=natural_method(rows, columns) if method == "auto" else method
    )

    if rows >= columns and X.numblocks[-2] > 1:
        # The summaries cannot be cut again, so alpha is cut as they are.
        total = _summaries(operands, options.pop("nan_policy", "propagate"))
        options.pop("method", None)
        both = {"summary": Operand(total, "")}
        if "alpha" in operands:
            alpha = operands["alpha"].array
            shared = zip(range(-1, -alpha.ndim - 1, -1), total.chunks[::-1], strict=False)
            cuts = {i: own for i, own in shared if sum(own) == alpha.shape[i]}
            both["alpha"] = Operand(alpha.rechunk(cuts), "")
        return as_arrays(each_block(partial(_solved, options), both), example)
    if X.numblocks[-1] > 1 and columns >= 2 * ASPECT * rows and not options.get("stats"):
        return _by_columns(function, operands, options, example)
    return as_arrays(each_block(solve, operands), example)


def _rotated(X: Array) -> tuple[Array, Array]:
    """Q and Z, square, with `X = Z @ Q.mH`. A row with a gap keeps it, and spoils no other."""
    read = Arguments(X=X)
    backend, xp, dtype = read.backend, read.backend.xp, read.precision("X")[0]
    with backend.context():
        values = backend.cast(read.convert("X", dtype), dtype)
        finite = xp.all(xp.isfinite(values), axis=-1, keepdims=True)
        q, r = long_qr(backend, backend.adjoint(xp.where(finite, values, 0.0)))
        missing = xp.any(xp.isnan(values), axis=-1, keepdims=True)
        Z = xp.where(finite, backend.adjoint(r), xp.where(missing, xp.nan, xp.full_like(r, xp.inf)))
    if read.masks:
        Z = np.ma.array(Z, mask=np.broadcast_to(read.masks["X"].any(-1, keepdims=True), Z.shape))
    return q, Z


def _turned_back(many: bool, pairs: list[tuple[Array, Array]], coef: Array) -> Array:
    ((q, _),) = pairs  # one for each chunk of rows
    return q @ coef if many else (q @ coef[..., None])[..., 0]


def _by_columns(
    function: Callable[..., LinearFit], operands: dict[str, Operand], options: dict[str, Any],
    example: LinearFit,
) -> LinearFit:  # fmt: skip
    """Rotating each chunk's columns changes neither `X @ X.mH` nor the norm of the coefficients,
    and leaves only N of them that are not zero. That smaller problem is solved in the same way."""
    X, many = operands["X"].array, operands["y"].core == "nk"
    rows, columns = X.shape[-2:]
    widths = X.chunks[-1]
    if min(widths) < ASPECT * rows:
        count = max(min(len(widths), columns // (ASPECT * rows)), 2)
        widths = tuple(np.diff(np.arange(count + 1) * columns // count).tolist())
    X = X.rechunk({-2: -1, -1: widths})
    pairs = X.map_blocks(_rotated, meta=np.empty((0,) * X.ndim, object))
    meta = np.empty_like(example.coef, shape=(0,) * X.ndim)
    Z = pairs.map_blocks(
        operator.itemgetter(1), chunks=(*X.chunks[:-1], (rows,) * len(widths)), meta=meta
    )
    others = {name: own.array for name, own in operands.items() if name != "X"}
    small = function(Z.rechunk({-1: FAN_IN * rows}), **others, **options)

    axes = [f"b{i}" for i in range(small.coef.ndim - 1 - many)]
    out = (*axes, "m", *"k" * many)
    coef = small.coef.rechunk({-1 - many: rows})
    chunks = {
        i: coef.chunks[i - X.ndim + 2 + len(axes)] for i, n in enumerate(X.shape[:-2]) if n > 1
    }
    if any(X.chunks[i] != own for i, own in chunks.items()):  # the other arrays were cut finer
        return _by_columns(
            function, {**operands, "X": Operand(X.rechunk(chunks), "nm")}, options, example
        )
    coef = da.blockwise(
        partial(_turned_back, many), out, pairs, (*axes[len(axes) - X.ndim + 2 :], "n", "m"),
        coef, out,
        align_arrays=False, adjust_chunks={"m": widths}, meta=da.utils.meta_from_array(small.coef),
    )  # fmt: skip
    # With a penalty the rank is the number of columns.
    rank = da.where(small.rank == Z.shape[-1], np.int32(columns), small.rank)
    return dataclasses.replace(small, coef=coef, rank=rank, method=example.method)


def predict_rows(function: Any, self: LinearFit, X: Any) -> da.Array:
    many = self._many_targets
    operands = {
        "X": Operand(lazy("X", X), "nm"),
        "coef": Operand(lazy("coef", self.coef), "m" + "k" * many),
        "intercept": Operand(lazy("intercept", self.intercept), "k" * many),
    }
    _checks.matrix("X", operands["X"].array.shape)
    predict = partial(predict_linear, many=many)
    return as_arrays(each_block(predict, operands, "n"), predict(**tiny(operands, n=1)))
