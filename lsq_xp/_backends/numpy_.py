"""NumPy: the portable primitives, plus the fused kernels, threads and in-place work."""

import math
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from lsq_xp import _threads
from lsq_xp._backends.base import Backend, IndexedBackend
from lsq_xp._problem import Array, Options, Problem, Solution, batch_shape, spans
from lsq_xp._solver.cholesky import constrain
from lsq_xp._solver.design import Design
from lsq_xp._solver.limits import gram_cutoff, rank_cutoff

T = TypeVar("T")

# BLAS works on a matrix of up to this many elements with one thread, so pieces can share the cores.
SERIAL = 2**13
# The order of a block in the factorisation of one large matrix.
BLOCK = 48
# Past this order LAPACK's QR works in blocks, on every core, and beats the kernel on one matrix.
BLOCKED_QR = 256
# In multiply-adds: what a call to LAPACK costs, and the least work that repays loading the kernel.
LAPACK_CALL, WORTH_A_KERNEL = 2**12, 2**20
# Fewer sums than this, each of more terms, are taken one after another and not side by side.
NARROW = 16
_KEPT = {-2: (..., None, slice(None)), -1: (..., None)}


class NumpyBackend(IndexedBackend):
    routes = *Backend.routes, "batch", "sweep"

    def __init__(self, threads: int = sys.maxsize) -> None:
        """`threads` is a limit beside those of `_threads.allowed`."""
        super().__init__(np, "cpu")
        self.threads = threads

    def asarray(self, value: Any, dtype: Any) -> Array:
        """Leaves the dtype alone: the solver converts a block at a time, which needs no copy."""
        return value

    def cast(self, array: Array, dtype: Any) -> Array:
        return array.astype(dtype, copy=False)

    def is_complex(self, dtype: Any) -> bool:
        return bool(np.dtype(dtype).kind == "c")

    def floating(self, bits: int, is_complex: bool = False) -> Any:
        return np.dtype(super().floating(bits, is_complex))

    def default_bits(self) -> int:
        return 64

    def widest_bits(self) -> int:
        return 64

    def careful_bits(self, bits: int) -> int:
        return 64

    def shortcut(self, options: Options, problem: Problem, *, rough: bool) -> Solution | None:
        from lsq_xp._backends import numpy_single

        X, y, weights, alpha = problem
        one = batch_shape(problem) == (1, 1) and y.shape[-1] == 1 and isinstance(X, np.ndarray)
        if not one or gram_cutoff(options) > max(
            numpy_single.LARGEST_RCOND, rank_cutoff(options.bits, None)
        ):
            return None
        y, weights = (None if own is None else own[0, 0, :, 0] for own in (y, weights))
        penalty, flags = 0.0 if alpha is None else alpha.item(), (options.intercept, options.omit)
        fit = numpy_single.solve_single(X[0, 0], y, penalty, weights, *flags, rough)
        if fit is None or fit.coef.dtype != options.dtype:
            return None
        fields = fit.coef, fit.intercept, fit.rank, fit.status
        return Solution(*(field.reshape(1, 1, -1, 1) for field in fields))

    def fused(self, options: Options, problem: Problem) -> Solution:
        from lsq_xp._fused import batch_driver

        solution = batch_driver.solve(options, problem, self.threads)
        if solution.factor is None or problem.tall or not options.intercept:
            return solution
        design = Design(self, options, problem, options.bits)
        return solution._replace(factor=constrain(design, solution.factor))

    def swept(self, _: Backend, options: Options, problem: Problem) -> Design:
        from lsq_xp._fused.sweep_design import SweepDesign

        return SweepDesign(self, options, problem)

    def any_nonzero(self, array: Array) -> bool:
        return bool(array.any())

    def may_hold_nan(self, array: Array) -> bool:
        return bool(np.isnan(array.min(initial=0)))

    def gram(self, a: Array, axis: int = -2) -> Array:
        # NumPy calls the symmetric product of BLAS, which sums in short runs itself.
        pair = (self.conj(a), a) if axis == -2 else (a, self.conj(a))
        return self.long_product(*pair, (axis, axis), self.longest_product // 2 + 1)

    def row_squares(self, a: Array) -> Array:
        return np.vecdot(a, a).real[..., None]

    def row_products(self, a: Array, b: Array) -> Array:
        return np.vecdot(a, b)[..., None]

    def to_device(self, array: np.ndarray, dtype: Any) -> Array:
        return self.cast(array, dtype)

    def _reflected(self, a: Array, *, basis: bool) -> tuple[Array, Array]:
        """The shape alone picks the kernel or LAPACK, so R has the same bits with or without Q."""
        (rows, order), count = a.shape[-2:], math.prod(a.shape[:-2])
        suits = a.dtype == np.float64 and order <= min(rows, BLOCKED_QR * count, 2 * BLOCKED_QR)
        if suits and count * (rows * order**2 + LAPACK_CALL) >= WORTH_A_KERNEL:
            from lsq_xp._fused import householder_driver

            return householder_driver.qr(a, self.threads, basis=basis)
        return np.linalg.qr(a) if basis else (None, np.linalg.qr(a, "r"))

    def qr(self, a: Array) -> tuple[Array, Array]:
        return self._reflected(a, basis=True)

    def triangle(self, a: Array) -> Array:
        return self._reflected(a, basis=False)[1]

    def less_product(self, b: Array, a: Array, coef: Array) -> Array:
        if b.shape[-1] == 1 or b.strides[-2] != b.itemsize or a.shape[1] < coef.shape[1]:
            return super().less_product(b, a, coef)
        return b - (coef.mT @ a.mT).mT  # each target is contiguous, so its product is made so too

    def packed(self, array: Array) -> Array:
        steps = sorted(array.strides[-2:])
        return array if steps[0] == array.itemsize or 1 in array.shape[-2:] else array.copy("K")

    # These are several times faster than `sum` along a short axis, or across one.
    def short_total(self, a: Array, axis: int) -> Array:
        a = a if axis == -2 else a.mT
        if a.shape[-1] < NARROW < a.shape[-2]:
            return np.vecdot(np.ones(a.shape[-2], a.dtype), a.mT)[_KEPT[axis]]
        return np.einsum("...ij->...j", a)[_KEPT[axis]]

    def short_squares(self, a: Array, axis: int) -> Array:
        a = a if axis == -2 else a.mT
        if a.shape[-1] < NARROW < a.shape[-2]:
            return np.vecdot(a.mT, a.mT).real[_KEPT[axis]]
        return np.einsum("...ij,...ij->...j", self.conj(a), a).real[_KEPT[axis]]

    def overwrites(self, order: int) -> bool:
        return order > BLOCK

    def inverse_factor(self, gram: Array, diagonal: Array) -> Array:
        order = gram.shape[-1]
        if not self.overwrites(order) or gram.shape[:-2] != diagonal.shape[:-2]:
            return Backend.inverse_factor(self, gram, diagonal)
        # In place, by blocks: numpy.linalg would spend more on copies than on arithmetic. SciPy's
        # LAPACK is no way out, as its threads and NumPy's spin against each other.
        np.einsum("...ii->...i", gram)[...] = diagonal[..., 0]
        blocks = spans(order, BLOCK)
        for block in blocks:  # the upper Cholesky factor
            start, stop = block.start, block.stop
            rows = gram[..., block, start:]
            rows -= self.adjoint(gram[..., :start, block]) @ gram[..., :start, start:]
            lower = self.cholesky(self.adjoint(gram[..., block, block]))
            inverse = self.inverse(self.adjoint(lower))
            rest = gram[..., block, stop:]
            solved = self.adjoint(inverse) @ rest
            # One correction makes the product with an inverse as stable as substitution.
            rest[...] = solved + self.adjoint(inverse) @ (rest - lower @ solved)
            gram[..., block, block], gram[..., block, :start] = inverse, 0
        for block in blocks[1:]:  # its inverse
            column = gram[..., : block.start, block] @ -gram[..., block, block]
            for rows in spans(block.start, 8 * BLOCK):
                known = slice(rows.start, block.start)
                gram[..., rows, block] = gram[..., rows, known] @ column[..., known, :]
        return gram

    def each(self, function: Callable[[Any], T], items: list[Any], elements: int) -> Iterable[T]:
        if elements > SERIAL or len(items) < 4:
            return map(function, items)
        # Each thread holds several pieces' worth of temporaries.
        return _threads.run(
            lambda: function, items, most=min(self.threads, max(2, len(items) // 24))
        )


NUMPY = NumpyBackend()
