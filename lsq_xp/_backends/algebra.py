"""The linear algebra that the Array API standard lacks, or leaves unspecified.

A matrix that fails to factor gives NaN and leaves the rest of its stack alone.
"""

import math
from collections.abc import Callable

import numpy as np

from lsq_xp._backends.arrays import Arrays
from lsq_xp._problem import Array, spans

# A sum of n equal terms can be off by n / 6 eps, as all its rounding errors share a sign. Long sums
# are therefore taken in runs of this length, and the runs added pairwise.
RUN = 128
# Larger triangles are inverted by halves, which turns most of the work into matrix products.
SMALL_TRIANGLE = 48
# The axes that `a @ b` sums over.
PRODUCT = -1, -2


class Algebra(Arrays):
    # The most rows that `gram` is given at once when they need no copy.
    longest_product = 2**15

    def packed(self, array: Array) -> Array:
        """The same array, or a copy if its strides would make products slow."""
        return array

    def conj(self, a: Array) -> Array:
        return self.xp.conj(a) if self.is_complex(a.dtype) else a

    def adjoint(self, a: Array) -> Array:
        return self.conj(a.mT)

    def multiply(self, a: Array, b: Array, axes: tuple[int, int] = PRODUCT) -> Array:
        """The broadcast matrix product over these axes of `a` and `b`, in full precision."""
        return (a if axes[0] == -1 else a.mT) @ (b if axes[1] == -2 else b.mT)

    def matmul(self, a: Array, b: Array, axis: int = -1) -> Array:
        """`a @ b`, or `a.mT @ b` over axis -2, as one product where `a` is shared along Q."""
        if a.ndim != 4 or b.ndim != 4 or a.shape[1] != 1 or b.shape[1] == 1:
            return self.multiply(a, b, (axis, -2))
        xp = self.xp
        count, (rows, columns) = b.shape[1], b.shape[2:]
        merged = xp.reshape(b.mT, (b.shape[0], 1, count * columns, rows))
        product = self.multiply(merged, a, (-1, axis))
        return xp.reshape(product, (product.shape[0], count, columns, product.shape[-1])).mT

    def less_product(self, b: Array, a: Array, coef: Array) -> Array:
        """`b - a @ coef`."""
        return b - self.matmul(a, coef)

    def inner(self, a: Array, b: Array) -> Array:
        """`a.mH @ b`, with an error that does not grow with the number of rows."""
        return self.long_product(self.conj(a), b, (-2, -2))

    def moments(self, a: Array, residual: Array) -> tuple[Array, Array, Array]:
        """`a.mH @ residual`, and each residual's sum of squares and of magnitudes."""
        return self.inner(a, residual), self.squares(residual), self.total(self.xp.abs(residual))

    def gram(self, a: Array, axis: int = -2) -> Array:
        """`a.mH @ a`, or `a @ a.mH` over axis -1. Refinement forgives it longer runs."""
        pair = (self.conj(a), a) if axis == -2 else (a, self.conj(a))
        return self.long_product(*pair, (axis, axis), 4 * RUN)

    def long_product(
        self, a: Array, b: Array, axes: tuple[int, int] = PRODUCT, run: int = RUN
    ) -> Array:
        """`multiply`, taken in runs."""
        length = a.shape[axes[0]]
        run = self.run_length(
            length, max(run, 8 * min(a.shape[-3 - axes[0]], b.shape[-3 - axes[1]]))
        )
        if length < 2 * run:
            return self.matmul(a, b, axes[0]) if axes[1] == -2 else self.multiply(a, b, axes)
        (a_runs, a_rest), (b_runs, b_rest) = (
            self.in_runs(a, axes[0], run),
            self.in_runs(b, axes[1], run),
        )
        total = self.add_up(self.multiply(a_runs, b_runs, axes))
        return total + self.multiply(a_rest, b_rest, axes) if length % run else total

    def total(self, a: Array, axis: int = -2) -> Array:
        """The sum over one of the last two axes, which is kept, taken in runs."""
        return self._add_runs(self.short_total, a, axis)

    def squares(self, a: Array, axis: int = -2) -> Array:
        """The `total` of the squared magnitudes."""
        return self._add_runs(self.short_squares, a, axis)

    def _add_runs(self, short: Callable[[Array, int], Array], a: Array, axis: int) -> Array:
        run = self.run_length(a.shape[axis], RUN)
        if a.shape[axis] < 2 * run:
            return short(a, axis)
        runs, rest = self.in_runs(a, axis, run)
        total = self.add_up(short(runs, axis))
        return total if rest is None else total + short(rest, axis)

    def short_total(self, a: Array, axis: int) -> Array:
        return self.xp.sum(a, axis=axis, keepdims=True)

    def short_squares(self, a: Array, axis: int) -> Array:
        return self.short_total(self.square(a), axis)

    def square(self, a: Array) -> Array:
        """The squared magnitude of each element."""
        if self.is_complex(a.dtype):
            return self.square(self.xp.real(a)) + self.square(self.xp.imag(a))
        return a * a

    def run_length(self, length: int, preferred: int) -> int:
        return preferred

    def in_runs(self, a: Array, axis: int, run: int) -> tuple[Array, Array]:
        """Cut an axis into a stack of runs, and what is left over."""
        xp, runs = self.xp, a.shape[axis] // run
        if axis == -2:
            stack = xp.reshape(a[..., : runs * run, :], (*a.shape[:-2], runs, run, a.shape[-1]))
            return stack, a[..., runs * run :, :] if a.shape[axis] % run else None
        stack = xp.reshape(a[..., : runs * run], (*a.shape[:-1], runs, run))
        return xp.moveaxis(stack, -2, -3), a[..., runs * run :] if a.shape[axis] % run else None

    def diagonal(self, a: Array) -> Array:
        """A new column with the real part of the diagonal."""
        diagonal = self.xp.linalg.diagonal(a)[..., None]
        return (self.xp.real(diagonal) if self.is_complex(a.dtype) else diagonal) + 0.0

    def row_squares(self, a: Array) -> Array:
        """The squared norm of each row, as a column."""
        return self.squares(a, -1)

    def row_products(self, a: Array, b: Array) -> Array:
        """The product of each real row of `a` with that of `b`, as a column."""
        return self.total(a * b, -1)

    def add_up(self, stack: Array) -> Array:
        """The sum of a stack of matrices, taken pairwise."""
        count = stack.shape[-3]
        if count <= 16:
            return self.xp.sum(stack, axis=-3)
        half = count // 2
        total = self.add_up(stack[..., :half, :, :] + stack[..., half : 2 * half, :, :])
        return total + stack[..., -1, :, :] if count % 2 else total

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

    def overwrites(self, order: int) -> bool:
        """Whether `inverse_factor` may work in place."""
        return False

    def inverse_factor(self, gram: Array, diagonal: Array) -> Array:
        """F, with `F @ F.mH` the inverse of `gram` after its diagonal is replaced by a column."""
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

    def eigh(self, a: Array) -> tuple[Array, Array]:
        """Of a finite Hermitian matrix."""
        values, vectors = self.xp.linalg.eigh(a)
        return values, vectors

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
