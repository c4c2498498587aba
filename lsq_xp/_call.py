"""One call to a fit of y on X: its arguments read and checked, and its statuses reported."""

import math
from typing import Any

import numpy as np

from lsq_xp import _checks, _labels
from lsq_xp._batch import only_where
from lsq_xp._inputs import Arguments
from lsq_xp._planning import Plan, Shapes, make_plan
from lsq_xp._problem import Array, Options, natural_method
from lsq_xp._status import Status


class Call:
    """Making one reads shapes and dtypes only. `others` are further arrays of the call."""

    def __init__(
        self, X: Any, y: Any, *, alpha: Any = 0.0, weights: Any = None, intercept: bool = False,
        nan_policy: str = "propagate", rcond: float | None = None, stats: bool = False,
        **others: Any,
    ) -> None:  # fmt: skip
        _checks.one_of("nan_policy", nan_policy, "propagate", "omit", "raise")
        _checks.given(X=X, y=y)
        _labels.check_samples(0, X=X, y=y, weights=weights)
        self.nan_policy = nan_policy
        self.arguments = Arguments(X=X, y=y, weights=weights, alpha=read_alpha(alpha), **others)
        self.backend = self.arguments.backend
        self.many, self.batch = check_shapes(self.arguments)
        self.rows, self.columns = self.arguments.arrays["X"].shape[-2:]
        self.options = Options(
            *self.arguments.precision("X", "y"),
            method=natural_method(self.rows, self.columns),
            intercept=_checks.flag("intercept", intercept),
            omit=nan_policy == "omit",
            rcond=_checks.read_rcond(rcond),
            stats=_checks.flag("stats", stats),
        )
        # For each of `arrays`, how many of its last axes are not batch axes.
        self.core = 2, 1 + self.many, 1, 0, 1 + self.many

    def may_split(self) -> bool:
        """Whether targets that share a design can differ in their gaps."""
        X, y = (self.arguments.arrays[name] for name in ("X", "y"))
        shared = math.prod(self.batch) * (y.shape[-1] if self.many else 1) > math.prod(X.shape[:-2])
        return "y" in self.arguments.masks or (self.options.omit and shared)

    def plan(self, method: str = "auto") -> Plan:
        _checks.one_of("method", method, "auto", "primal", "dual")
        X, y, weights, alpha = (self.arguments.arrays[name] for name in Shapes._fields[:4])
        own = None if weights is None else tuple(weights.shape)
        if "X" in self.arguments.masks:
            own = np.broadcast_shapes(own or (), X.shape[:-1])
        shapes = Shapes(
            tuple(X.shape), tuple(y.shape), own, None if alpha is None else tuple(alpha.shape),
            self.many, self.may_split(),
        )  # fmt: skip
        known = float(alpha.real) if isinstance(alpha, np.ndarray) and not alpha.ndim else None
        return make_plan(
            self.backend, self.options, shapes, method, 0.0 if alpha is None else known
        )

    def arrays(self) -> tuple[Array, Array, Array | None, Array | None, Array | None]:
        """X, y, the weights with zeros in masked rows, alpha, and where y is not masked."""
        arguments, backend, masks = self.arguments, self.backend, self.arguments.masks
        dtype, real = self.options.dtype, backend.floating(self.options.bits)
        X, y = arguments.convert("X", dtype), arguments.convert("y", dtype)
        weights, alpha = arguments.convert("weights", real), arguments.convert("alpha", real)
        if "weights" in masks:
            weights = backend.asarray(
                np.where(masks["weights"], 0, arguments.arrays["weights"]), real
            )
        if "X" in masks:
            with backend.context():
                weights = only_where(
                    backend, backend.asarray(~masks["X"].any(axis=-1), real), weights
                )
        if self.nan_policy == "raise" and not all(
            backend.concrete(a) for a in (X, y, weights) if a is not None
        ):
            raise ValueError(
                "nan_policy='raise' cannot raise on traced values. "
                "Use 'propagate', and test fit.ok."
            )
        self._read = {"X": X, "y": y, "weights": weights, "alpha": alpha}
        return X, y, weights, alpha, backend.asarray(~masks["y"], real) if "y" in masks else None

    def splits(self) -> bool:
        """Whether each target must be a problem of its own. Otherwise they share their factor."""
        masked = "y" in self.arguments.masks
        return self.may_split() and (masked or self.backend.may_hold_nan(self._read["y"]))

    def report(
        self,
        status: Array,
        *,
        x_name: str = "X",
        design: Array | None = None,
        settled: bool = False,
    ) -> None:
        """Raise or warn, as the statuses require. `settled` is as in `Backend.tally`."""
        backend, (X, y, weights, alpha) = self.backend, self._read.values()
        failures = _checks.count_failures(backend, status, settled=settled)
        # A negative weight or penalty always fails its problem, so a clean batch needs no look.
        if failures.keys() - {Status.RANK_DEFICIENT} or not backend.concrete(status):
            _checks.not_negative(backend, "weights", weights, finite=False)
            _checks.not_negative(backend, "alpha", alpha, finite=True)
        if self.nan_policy == "raise" and Status.INVALID_DATA in failures:
            arrays = {x_name: X, "the basis": design, "y": y, "weights": weights}
            self.raise_for_nan(failures[Status.INVALID_DATA], arrays)
        _checks.warn(failures, math.prod(status.shape), self.advice())

    def advice(self) -> dict[Status, str]:
        """What to do about a status, where this kind of fit knows better than the usual."""
        return {}

    def raise_for_nan(self, count: int, arrays: dict[str, Array]) -> None:
        xp = self.backend.xp
        with self.backend.context():
            names = [k for k, a in arrays.items() if a is not None and not xp.all(xp.isfinite(a))]
        if names:
            raise ValueError(
                f"NaN or infinity in {' and '.join(names)} spoils {count:,} of the fits, and "
                "nan_policy is 'raise'. Use nan_policy='omit' to skip the rows that hold NaN."
            )


def read_alpha(alpha: Any) -> Any:
    """`None` for a penalty known to be zero, which then costs nothing."""
    if alpha is None or isinstance(alpha, bool):
        raise TypeError(f"alpha must be a number or an array of them, got {alpha}")
    if isinstance(alpha, int | float):
        if not 0 <= alpha < math.inf:
            raise ValueError(f"alpha must be finite and zero or more, got {alpha}")
        return float(alpha) or None
    return alpha


def check_shapes(arguments: Arguments) -> tuple[bool, tuple[int, ...]]:
    """Whether y has an axis of targets, and the shape of the batch."""
    if "alpha" in arguments.masks:
        raise ValueError("alpha must have no masked entry")
    shapes = {name: tuple(a.shape) for name, a in arguments.arrays.items() if a is not None}
    if len(shapes["X"]) == 1 and len(shapes.get("y", ())) == 2:
        raise ValueError(
            f"X must have shape (..., N, M), got {shapes['X']}, and y has {shapes['y']}. The "
            "design comes first: are they swapped? If X is one feature, write X[:, None]."
        )
    _checks.matrix("X", shapes["X"])
    many = "y" in shapes and _checks.has_many_targets(shapes["X"], shapes["y"])
    rows = shapes["X"][-2]
    if "weights" in shapes and shapes["weights"][-1:] != (rows,):
        raise ValueError(
            f"weights must have shape (..., {rows}), one for each row of X, got {shapes['weights']}"
        )
    own = {"X": 2, "y": 1 + many, "weights": 1, "alpha": 0}
    batches = {name: s[: len(s) - own[name]] for name, s in shapes.items() if name in own}
    return many, _checks.broadcast(**batches)
