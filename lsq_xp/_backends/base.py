"""A backend: the few primitives in which array libraries differ.

This one runs on any eager Array API library. Those of particular libraries override what they can
do better. To its parents' arrays, algebra and flow, this adds routes and derivatives.
"""

import math
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from lsq_xp._backends.flow import Flow
from lsq_xp._cost.profile import Profile, active
from lsq_xp._cost.sizes import Traits
from lsq_xp._problem import (
    Array,
    Options,
    Problem,
    Solution,
)
from lsq_xp._status import DOUBTFUL, OK, Status

T = TypeVar("T")
CPU = f"{platform.machine()} with {os.cpu_count()} cores"


@dataclass(frozen=True)
class Callback:
    """A caller's function. Two are equal if a compiled program for one serves the other."""

    function: Callable[..., Any] = field(compare=False)
    key: Any = field(default_factory=object)
    traced: bool = False  # it closes over arrays that may be differentiated


class Backend(Flow):
    # Temporaries are kept near this many elements, by working in pieces.
    piece = 2**19
    # A larger batch than this is refined just once, for a loop would cost more than it saves.
    most_refined: float = math.inf
    # Whether problems that an economy of the Gram rung fails are worth a second try without it.
    retries = True
    routes: tuple[str, ...] = "blocks", "shared", "qr"
    # Whether the library differentiates automatically.
    automatic = False
    # Whether each operation of a call is compiled, and no shape may depend on a value.
    compiles = False
    # Whether one more operation, or a look at values, is cheap: it is for eager code on a CPU.
    looks = True
    CODES = range(DOUBTFUL, len(Status))

    def worker(self) -> "Backend":
        """The backend that does this one's arithmetic."""
        return self

    def for_first_rung(self) -> "Backend":
        """The backend for work that is never differentiated."""
        return self

    def for_rare_work(self) -> "Backend":
        """The backend for the later rungs, where speed matters less than the time to compile."""
        return self

    def tally(self, status: Array, settled: bool = False) -> dict[int, int]:
        """How many times each status occurs, if it does.

        `settled` says that they come straight from the call's one climb of the ladder.
        """
        if not self.any_nonzero(status):
            return {OK: math.prod(status.shape)}
        counts = {code: int(self.xp.count_nonzero(status == code)) for code in self.CODES}
        return {code: count for code, count in counts.items() if count}

    def any_nonzero(self, array: Array) -> bool:
        return bool(self.xp.any(array != 0))

    def in_doubt(self, status: Array) -> bool:
        """False only if no problem needs the next rung."""
        return not self.certainly(status != DOUBTFUL)

    def may_hold_nan(self, array: Array) -> bool:
        """False only if the array is known to hold none."""
        return not self.concrete(array) or not self.certainly(array == array)

    # Routes through the first rung

    def traits(self) -> Traits:
        library = self.xp.__name__.rpartition(".")[2]
        return Traits(library, "cpu", self.piece, self.routes, self.careful_bits(32))

    def device_name(self) -> str:
        return CPU

    def costs(self) -> tuple[Traits, Profile]:
        """What the cost model needs to know."""
        traits = self.traits()
        return traits, active(traits, self.device_name())

    def to_device(self, array: np.ndarray, dtype: Any) -> Array:
        """Like `asarray`, but the copy is made now."""
        return self.asarray(array, dtype)

    def wait(self, array: Array) -> None:
        """Return when an array has been computed."""
        self.any_nonzero(array)

    def delegate(
        self, solve: Callable[..., Solution], options: Options, problem: Problem
    ) -> Solution | None:
        """The result of `solve` on another backend, if one does this one's work."""
        return None

    def shortcut(self, options: Options, problem: Problem, *, rough: bool) -> Solution | None:
        """One small problem's solution without its factor, if there is a quick way.

        `rough` says that the contract is enough, even where more digits would be cheap.
        """
        return None

    def fused(self, options: Options, problem: Problem) -> Solution:
        """The whole rung in one kernel, for a backend that lists such a route."""
        raise NotImplementedError

    def swept(self, _: "Backend", options: Options, problem: Problem) -> Any:
        """A `Design` with faster passes over the data, for a backend that lists that route."""
        raise NotImplementedError

    def block(self) -> int:
        """The elements in a temporary of work that is mostly large matrix products."""
        return 2**22 if self.traits().kind == "cpu" else 2**26

    def batch_piece(self, expands: bool) -> int:
        """The elements in a piece of the first rung, which may expand a shared design."""
        return self.piece

    # Derivatives

    def constant(self, array: Array) -> Array:
        """The same values, which no derivative passes through."""
        return array

    def differentiates(self, arrays: tuple[Array | None, ...]) -> bool:
        """Whether a derivative with respect to any of these arrays may be asked for."""
        return False

    def with_derivative(self, value: T, surrogate: Callable[..., T], *arrays: Any) -> T:
        """A `value` made from constants, with the derivatives of `surrogate(*arrays)`.

        The surrogate is called only for a derivative, so it must close over no array.
        """
        return value

    def slope(self, function: Callable[[Array], Array], point: Array) -> Array:
        """The derivative of `function(point + t)` by the scalar t, if `automatic` holds."""
        raise NotImplementedError

    def callback(self, function: Callable[..., Any], *examples: Any) -> Callback:
        """A caller's function, fit to be a static argument of `run`."""
        return Callback(function)

    def differentiable(
        self, solve: Callable[..., Solution], options: Options, problem: Problem
    ) -> Solution:
        """`solve(self, options, problem)`, with the derivatives of `_solver/derivative.py`."""
        return solve(self, options, problem)


class IndexedBackend(Backend):
    """A library that can read and write through arrays of indices, as NumPy does."""

    def take(self, p: Array, q: Array, array: Array) -> Array:
        designs, sharers = array.shape[:2]
        return array if designs * sharers == 1 else array[p % designs, q % sharers][:, None]

    def put(self, p: Array, q: Array, array: Array, values: Array) -> None:
        array[p, q] = self.cast(values[:, 0], array.dtype)
