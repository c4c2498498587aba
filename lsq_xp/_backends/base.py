"""The primitives that the Array API standard lacks, in a form that any eager library can run.

A backend for a particular library overrides those that it can do better.
"""

import contextlib
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
import psutil
from array_api_compat import device as device_of

from lsq_xp._problem import Array, Options, Problem, Solution, batch_shape, tree_map

T = TypeVar("T")

# A sum of n equal terms can be off by n / 6 eps, as all its rounding errors share a sign. Products
# over a long axis are therefore taken in runs of this length, and the runs added pairwise.
RUN = 128
# Larger triangles are inverted by halves, which turns most of the work into matrix products.
SMALL_TRIANGLE = 48


class Backend:
    """An array library on one device."""

    # Temporaries are kept near this many elements, by working in pieces.
    piece = 2**19
    # The most rows that `gram` is given at once when they need no copy.
    longest_product = 2**15

    def __init__(self, xp: Any, device: Any) -> None:
        self.xp = xp
        self.device = device

    @classmethod
    def on_device_of(cls, xp: Any, arrays: dict[str, Array]) -> Self:
        """The backend for these named arrays, which must share a device."""
        devices = {name: device_of(array) for name, array in arrays.items()}
        first, *others = devices.values()
        if any(device != first for device in others):
            listed = ", ".join(f"{name} is on {device}" for name, device in devices.items())
            raise ValueError(f"the arrays must be on one device, but {listed}")
        return cls(xp, first)

    # Arrays and types

    def asarray(self, value: Any, dtype: Any) -> Array:
        """A NumPy array, or one of this library, as an array of this library and `dtype`."""
        if isinstance(value, np.ndarray):
            name = f"{'complex' if self.is_complex(dtype) else 'float'}{self.item_bytes(dtype) * 8}"
            value = self.xp.asarray(np.array(value, name, order="C"), device=self.device)
        return self.cast(value, dtype)

    def cast(self, array: Array, dtype: Any) -> Array:
        return array if array.dtype == dtype else self.xp.astype(array, dtype)

    def describe(self, dtype: Any) -> tuple[bool, int | None]:
        """Whether a dtype is complex, and the bits of its real part (`None` if it is exact)."""
        if self.xp.isdtype(dtype, ("bool", "integral")):
            return False, None
        return self.is_complex(dtype), self.xp.finfo(dtype).bits

    def is_complex(self, dtype: Any) -> bool:
        return bool(self.xp.isdtype(dtype, "complex floating"))

    def item_bytes(self, dtype: Any) -> int:
        return int(self.xp.finfo(dtype).bits) // (4 if self.is_complex(dtype) else 8)

    def floating(self, bits: int, is_complex: bool = False) -> Any:
        return getattr(self.xp, f"complex{2 * bits}" if is_complex else f"float{bits}")

    def default_bits(self) -> int:
        """The precision that integers are given."""
        defaults = self.xp.__array_namespace_info__().default_dtypes(device=self.device)
        return int(self.xp.finfo(defaults["real floating"]).bits)

    def widest_bits(self) -> int:
        dtypes = self.xp.__array_namespace_info__().dtypes(device=self.device)
        return 64 if "float64" in dtypes else 32

    def careful_bits(self, bits: int) -> int:
        """The precision in which hard problems of `bits` bits are best worked."""
        return bits

    def full(self, shape: tuple[int, ...], value: Any, dtype: Any) -> Array:
        return self.xp.full(shape, value, dtype=dtype, device=self.device)

    def eye(self, order: int, dtype: Any) -> Array:
        return self.xp.eye(order, dtype=dtype, device=self.device)

    def arange(self, count: int) -> Array:
        return self.xp.arange(count, device=self.device)

    def memory(self) -> int:
        """The bytes of memory that the device has."""
        return int(psutil.virtual_memory().total)

    def all_zero(self, array: Array) -> bool:
        return not self.xp.any(array != 0)

    def may_hold_nan(self, array: Array) -> bool:
        """False only if the array is known to hold none."""
        return not self.concrete(array) or not self.certainly(array == array)

    # Accelerators of the Gram rung

    def fused(self, options: Options, problem: Problem) -> Solution | None:
        """The whole rung in one kernel, if there is one for this batch."""
        return None

    def swept(self, options: Options, problem: Problem) -> Any:
        """A `Design` with faster passes over the data, if there is one for this problem."""
        return None

    def batch_piece(self, problem: Problem, options: Options) -> int:
        """The elements in a piece of the first rung."""
        return self.piece

    # Linear algebra. A matrix that fails gives NaN and leaves the rest of its stack alone.

    def adjoint(self, a: Array) -> Array:
        return self.xp.conj(a.mT) if self.is_complex(a.dtype) else a.mT

    def multiply(self, a: Array, b: Array) -> Array:
        """The broadcast matrix product, in full precision."""
        return a @ b

    def matmul(self, a: Array, b: Array) -> Array:
        """`a @ b`, as one product where `a` is shared along Q."""
        if a.ndim != 4 or b.ndim != 4 or a.shape[1] != 1 or b.shape[1] == 1:
            return self.multiply(a, b)
        xp = self.xp
        count, (rows, columns) = b.shape[1], b.shape[2:]
        merged = xp.reshape(b.mT, (b.shape[0], 1, count * columns, rows))
        product = self.multiply(merged, a.mT)
        return xp.reshape(product, (product.shape[0], count, columns, a.shape[2])).mT

    def inner(self, a: Array, b: Array, run: int = RUN) -> Array:
        """`a.mH @ b`, with an error that does not grow with the number of rows."""
        rows = a.shape[-2]
        run = max(run, 8 * min(a.shape[-1], b.shape[-1]))
        runs = rows // run
        if runs < 2:
            return self.matmul(self.adjoint(a), b)
        whole = runs * run
        a_runs, b_runs = (
            self.xp.reshape(x[..., :whole, :], (*x.shape[:-2], runs, run, x.shape[-1]))
            for x in (a, b)
        )
        total = self.add_up(self.multiply(self.adjoint(a_runs), b_runs))
        if whole < rows:
            total = total + self.matmul(self.adjoint(a[..., whole:, :]), b[..., whole:, :])
        return total

    def add_up(self, stack: Array) -> Array:
        """The sum of a stack of matrices, taken pairwise."""
        count = stack.shape[-3]
        if count <= 16:
            return self.xp.sum(stack, axis=-3)
        half = count // 2
        total = self.add_up(stack[..., :half, :, :] + stack[..., half : 2 * half, :, :])
        return total + stack[..., -1, :, :] if count % 2 else total

    def gram(self, a: Array) -> Array:
        """`a.mH @ a`."""
        return self.inner(a, a, 2 * RUN)

    def row_squares(self, a: Array) -> Array:
        """The squared norm of each row, as a column."""
        return self.xp.sum(self.xp.abs(a) ** 2, axis=-1, keepdims=True)

    def cholesky(self, a: Array) -> Array:
        return self._guarded(self.xp.linalg.cholesky, a)

    def inverse(self, a: Array) -> Array:
        return self._guarded(self.xp.linalg.inv, a)

    def invert_upper(self, a: Array) -> Array:
        """The inverse of an upper triangle. Elimination exchanges no rows in one."""
        xp, order = self.xp, a.shape[-1]
        if order <= SMALL_TRIANGLE:
            return self.inverse(a)
        half = order // 2
        first, last = (
            self.invert_upper(a[..., :half, :half]),
            self.invert_upper(a[..., half:, half:]),
        )
        corner = -self.multiply(self.multiply(first, a[..., :half, half:]), last)
        rows = xp.concat([first, corner], axis=-1), xp.concat([a[..., half:, :half], last], axis=-1)
        return xp.concat(rows, axis=-2)

    def inverse_factor(self, gram: Array, diagonal: Array) -> Array:
        """F, with `F @ F.mH` the inverse of `gram` after its diagonal is replaced by a column.

        It may overwrite `gram`.
        """
        is_diagonal = self.eye(gram.shape[-1], self.xp.bool)
        gram = self.xp.where(is_diagonal, self.cast(diagonal, gram.dtype), gram)
        return self.invert_upper(self.adjoint(self.cholesky(gram)))

    def qr(self, a: Array) -> tuple[Array, Array]:
        q, r = self.xp.linalg.qr(a)
        return q, r

    def triangle(self, a: Array) -> Array:
        """The R of `qr`, to the bit."""
        return self.qr(a)[1]

    def svd(self, a: Array) -> tuple[Array, Array, Array]:
        """Of a square, finite matrix."""
        u, s, vh = self.xp.linalg.svd(a)
        return u, s, vh

    def _guarded(self, function: Callable[[Array], Array], a: Array) -> Array:
        """Run a routine that raises for a whole stack, narrowing a failure down to its matrix."""
        try:
            return function(a)
        except np.linalg.LinAlgError:
            stack = self.xp.reshape(a, (-1, *a.shape[-2:]))
        count = stack.shape[0]
        if count == 1:
            return self.xp.full_like(a, math.nan)
        parts = [self._guarded(function, stack[s, ...]) for s in spans(count, -(-count // 32))]
        return self.xp.reshape(self.xp.concat(parts), a.shape)

    # Control

    def context(self) -> contextlib.AbstractContextManager[Any]:
        """Local settings under which all the work runs. NaN is expected there, so it is quiet."""
        return np.errstate(all="ignore")

    def run(self, function: Callable[..., T], static: tuple[Any, ...], *arrays: Any) -> T:
        """Call `function(self, *static, *arrays)`, compiled if the library compiles."""
        with self.context():
            return function(self, *static, *arrays)

    def concrete(self, array: Array) -> bool:
        """Whether the values can be read."""
        return True

    def certainly(self, condition: Array) -> bool:
        """True if `condition` holds everywhere and that is cheap to find out. It saves work."""
        return bool(self.xp.all(condition))

    def at_most(self, counts: Array, bound: int) -> int:
        """A number that no count exceeds, and `bound` if shapes may not depend on values."""
        return int(self.xp.max(counts)) if self.concrete(counts) else bound

    def repeat(self, body: Callable[[T], T], state: T, again: Callable[[T], Array], most: int) -> T:
        """Apply `body` while `again(state)` holds, up to `most` times."""
        for _ in range(most):
            if not again(state):
                break
            state = body(state)
        return state

    def refine(self, body: Callable[[T], T], state: T, again: Callable[[T], Array], most: int) -> T:
        """Like `repeat`, but `body` runs once at least, and need not run again."""
        return self.repeat(body, body(state), again, most - 1)

    def each(self, function: Callable[[Any], T], items: list[Any], elements: int) -> Iterable[T]:
        """Map over independent pieces of a batch, whose matrices have this many `elements`."""
        return map(function, items)

    def in_pieces(self, solve: Callable[[Problem], T], problem: Problem, size: int) -> T:
        """Solve `size` problems at a time, and join the results."""
        designs, sharers = batch_shape(problem)
        size = max(size, 1)
        if designs * sharers <= size:
            return solve(problem)
        places = [(p, q) for p in spans(designs, size // sharers) for q in spans(sharers, size)]
        pieces = self.each(
            lambda place: solve(tree_map(partial(_cut, *place), problem)),
            places,
            math.prod(problem.X.shape[-2:]),
        )
        whole: Any = None
        for (p, q), piece in zip(places, pieces, strict=True):
            if whole is None:
                whole = tree_map(
                    lambda a: self.full((designs, sharers, *a.shape[2:]), 0, a.dtype), piece
                )
            tree_map(lambda a, part, p=p, q=q: a.__setitem__((p, q, ...), part), whole, piece)
        return whole  # type: ignore[no-any-return]

    def redo(self, mask: Array, solve: Callable[[Any], T], inputs: Any, results: T, size: int) -> T:
        """Where `mask`, of shape (P, Q), holds, replace `results` by `solve(inputs)`.

        Only those problems are worked on, `size` at a time. `results` may be overwritten.
        """
        xp = self.xp
        (flat,) = xp.nonzero(xp.reshape(mask, (-1,)))
        count = flat.shape[0]
        if count == math.prod(mask.shape) and count <= max(size, 1):
            return solve(inputs)
        places = [(flat[s] // mask.shape[1], flat[s] % mask.shape[1]) for s in spans(count, size)]
        pieces = self.each(
            lambda place: solve(tree_map(partial(self.take, *place), inputs)),
            places,
            math.prod(inputs[0].shape[-2:]),
        )
        for place, piece in zip(places, pieces, strict=True):
            tree_map(partial(self.put, *place), results, piece)
        return results

    def take(self, p: Array, q: Array, array: Array) -> Array:
        """The problems at these places, along P. An array shared by all stays shared."""
        designs, sharers = array.shape[:2]
        if designs * sharers == 1:
            return array
        # Indexing by arrays is in the standard only when every axis has one.
        flat = self.xp.reshape(array, (designs * sharers, 1, *array.shape[2:]))
        return self.xp.take(flat, p % designs * sharers + q % sharers, axis=0)

    def put(self, p: Array, q: Array, array: Array, values: Array) -> None:
        """The inverse of `take`, for places in ascending order."""
        designs, sharers = array.shape[:2]
        wanted, every = p * sharers + q, self.arange(designs * sharers)
        found = self.xp.clip(self.xp.searchsorted(wanted, every), max=wanted.shape[0] - 1)
        mask = self.xp.reshape(self.xp.take(wanted, found) == every, (designs, sharers))
        array[mask] = values[:, 0, ...]

    def constant(self, array: Array) -> Array:
        """The same values, which no derivative passes through."""
        return array

    def differentiates(self, problem: Problem) -> bool:
        """Whether a derivative of this problem's solution may be asked for."""
        return False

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


def spans(length: int, most: int) -> list[slice]:
    """Cut an axis into nearly equal slices of at most `most`, or of one if that is less."""
    count = -(-length // max(most, 1))
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]


def _cut(p: slice, q: slice, array: Array) -> Array:
    whole = slice(None)
    return array[p if array.shape[0] > 1 else whole, q if array.shape[1] > 1 else whole, ...]
