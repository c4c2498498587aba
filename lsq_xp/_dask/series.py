"""The curve fits on Dask arrays: mapped over the batch, with each series in one chunk."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from lsq_xp._checks import quietly
from lsq_xp._curves.result import SeriesFit
from lsq_xp._curves.series import read_axis
from lsq_xp._dask.blocks import Operand, as_arrays, each_block, lazy, tiny
from lsq_xp._problem import leaves, tree_map

# Arguments with batch axes, and the letters of their other axes.
PARAMETERS = {"alpha": "", "period": "", "p0": "p", "lower": "p", "upper": "p"}
# The samples on which a call is tried.
TRIED = 256


def _sampled(name: str, value: Any, axis: int) -> Operand:
    """With the samples last. `axis` counts from the end."""
    dated = getattr(getattr(value, "dtype", None), "kind", "f") in "mM" and not isinstance(
        value, da.Array
    )
    if dated:
        value = da.from_array(
            np.asarray(value, "M8[ns]" if hasattr(value.dtype, "tz") else None), -1
        )
    array = lazy(name, value)
    if array.ndim > 1:
        array = da.moveaxis(array[(None,) * max(-axis - array.ndim, 0)], axis, -1)
    return Operand(array, "n")


def _named(x: Any) -> dict[str, Any]:
    if isinstance(x, tuple) and x and np.ndim(x[0]):
        return {f"x[{i}]": own for i, own in enumerate(x)}
    return {"x": x}


def _operands(arrays: dict[str, Any], axis: int) -> dict[str, Operand]:
    return {name: _sampled(name, own, axis) for name, own in arrays.items()}


def _regrouped(arrays: dict[str, Any]) -> dict[str, Any]:
    if several := [arrays.pop(name) for name in list(arrays) if name.startswith("x[")]:
        arrays["x"] = tuple(several)
    if "lower" in arrays:
        arrays["bounds"] = arrays.pop("lower"), arrays.pop("upper")
    return arrays


def _fit(function: Callable[..., SeriesFit], **arrays: Any) -> SeriesFit:
    return function(**_regrouped(arrays))


def series(
    function: Callable[..., SeriesFit],
    x: Any,
    y: Any,
    weights: Any = None,
    axis: int = -1,
    **options: Any,
) -> SeriesFit:
    data = _named(x) | {"y": y} | ({} if weights is None else {"weights": weights})
    axis = read_axis(axis, {name: np.shape(own) for name, own in data.items()})
    operands = _operands(data, axis)
    if options.get("bounds") is not None and any(np.ndim(own) > 1 for own in options["bounds"]):
        options["lower"], options["upper"] = (
            own if np.ndim(own) else [own] for own in options.pop("bounds")
        )
    for name, core in PARAMETERS.items():
        value: Any = options.get(name)
        if (
            isinstance(value, da.Array)
            or (name in ("lower", "upper") and name in options)
            or np.ndim(value) > len(core)
        ):
            operands[name] = Operand(lazy(name, options.pop(name)), core)
    options.pop("progress", None)  # Dask has its own

    fit, trial = partial(_fit, partial(function, **options)), tiny(operands, n=TRIED)
    trial["weights"] = np.zeros_like(trial["y"], float)  # so that nothing is solved
    result = as_arrays(each_block(fit, operands), quietly(fit, **trial))
    return dataclasses.replace(result, _axis=axis)


def _predicted(method: str, fit: SeriesFit, **arrays: Any) -> Any:
    own = iter([arrays.pop(name) for name in list(arrays) if name.startswith("leaf")])
    return getattr(tree_map(lambda _: next(own), fit), method)(**_regrouped(arrays))


def predict_series(function: Any, self: SeriesFit, x: Any) -> da.Array:
    scalar = not isinstance(x, tuple) and not np.ndim(x)
    unused: dict[str, Any] = {"stats": None} if function.__name__ == "predict" else {}
    bare = dataclasses.replace(self, _axis=-1, **unused)
    operands = _operands(_named(np.reshape(x, 1) if scalar else x), self._axis)
    for index, leaf in enumerate(leaves(bare)):
        core = "".join(chr(0x100 + 2 * index + i) for i in range(leaf.ndim - self.status.ndim))
        operands[f"leaf {index}"] = Operand(lazy("fit", leaf), core)
    predict = partial(_predicted, function.__name__, tree_map(lambda _: 0, bare))
    fitted = as_arrays(each_block(predict, operands, "n"), predict(**tiny(operands, n=1)))
    return fitted[..., 0] if scalar else da.moveaxis(fitted, -1, self._axis)
