"""A problem with its absent rows zeroed, its means removed and its weights applied.

That matrix is called A here, and its targets b. It is never held whole: it is made a block at a
time, along its rows in the primal form and its columns in the dual. No other module of the
portable solver knows about missing values.
"""

import math
import operator
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array, Options, Problem, batch_shape, pairwise, spans
from lsq_xp._solver.arrays import join, nonzero, norm, root
from lsq_xp._solver.limits import SMALL_ROW

T = TypeVar("T")
ALL = slice(None)
# A block of targets is this many times smaller than usual, to stay in the cache.
CACHED = 8


class Moments(NamedTuple):
    """Sums over the rows, at a residual `r = b - A @ coef`."""

    gram: Array | None  # A.mH @ A
    gradient: Array  # A.mH @ r
    misfit: Array  # |r|**2
    magnitude: Array  # sum(|r|)
    level: Array | None  # roots.T @ r, with an intercept


class Design:
    """The problem as the rungs see it, in a working precision of `bits` bits.

    It is in the form with the smaller Gram matrix, unless `larger` asks for the other.
    """

    def __init__(
        self,
        backend: Backend,
        options: Options,
        problem: Problem,
        bits: int,
        *,
        larger: bool = False,
    ) -> None:
        self.backend, self.options, self.problem, self.bits = backend, options, problem, bits
        self.xp = backend.xp
        self.dtype = backend.floating(bits, backend.is_complex(options.dtype))
        self.real_dtype = backend.floating(bits)
        self.rows, self.columns = problem.X.shape[-2:]
        self.tall, self.larger, self.primal = problem.tall, larger, problem.tall != larger
        self.order, self.length = sorted((self.rows, self.columns), reverse=larger)
        self.batch = batch_shape(problem)
        self.alpha = None
        if problem.alpha is not None:
            alpha = backend.cast(problem.alpha, self.real_dtype)
            self.alpha = self.xp.where(alpha < 0, self.xp.nan, alpha)

    def spans(self, least: int = 1, *, targets: bool = True) -> list[slice]:
        """Slices that make blocks of a bounded size, or of length `least`."""
        designs, sharers = self.batch
        copies = sharers if self.problem.weights is not None or self.options.omit else 1
        breadth = self.order * copies + (
            sharers * self.problem.y.shape[-1] if targets and self.primal else 0
        )
        return spans(self.length, max(self.backend.piece // (designs * breadth), 2 * least))

    def _raw(self, span: slice) -> Array:
        return self.problem.X[..., span, :] if self.primal else self.problem.X[..., span]

    # Rows

    @cached_property
    def usable(self) -> Array | None:
        """Which rows are present, (N, 1), or `None` if all are known to be."""
        xp, weights = self.xp, self.problem.weights
        usable = None if weights is None else weights != 0
        if self.options.omit:
            parts = [xp.any(xp.isnan(self._raw(s)), axis=-1, keepdims=True) for s in self.spans()]
            missing = xp.concat(parts, axis=-2) if self.primal else pairwise(operator.or_, parts)
            missing = missing | xp.any(xp.isnan(self.problem.y), axis=-1, keepdims=True)
            # A negative weight stays, so that it is noticed.
            usable = ~missing if weights is None else (~missing & (weights > 0)) | (weights < 0)
        return None if usable is None or self.backend.certainly(usable) else usable

    @cached_property
    def weights(self) -> Array | None:
        """Zero in absent rows, or `None` if all are one."""
        backend, weights = self.backend, self.problem.weights
        if weights is None:
            return None if self.usable is None else backend.cast(self.usable, self.real_dtype)
        weights = backend.cast(weights, self.real_dtype)
        return weights if self.usable is None else self.xp.where(self.usable, weights, 0.0)

    @cached_property
    def roots(self) -> Array:
        """The square roots of the weights: the intercept's column."""
        if self.weights is None:
            one = self.backend.full((1, 1, 1, 1), 1.0, self.real_dtype)
            return self.xp.broadcast_to(one, (1, 1, self.rows, 1))
        return root(self.backend, self.weights)

    @cached_property
    def count(self) -> Array:
        """The number of usable rows."""
        if self.usable is None:
            return self.backend.full((1, 1, 1, 1), self.rows, self.xp.int32)
        present = self.backend.cast(self.usable, self.xp.int32)
        return self.xp.sum(present, axis=-2, keepdims=True, dtype=self.xp.int32)

    @cached_property
    def weight_root(self) -> Array:
        """The root of the total weight."""
        if self.weights is None:
            return self.backend.full((1, 1, 1, 1), self.rows**0.5, self.real_dtype)
        return norm(self.backend, self.roots)

    def present(self, values: Array, rows: slice = ALL, dtype: Any = None) -> Array:
        """Some rows of X or y, by default in the working precision, with zeros if absent."""
        values = self.backend.cast(values, self.dtype if dtype is None else dtype)
        if self.usable is None:
            return values
        return self.xp.where(self.usable[..., rows, :], values, 0.0)

    # Centring

    def average(self, values: Array, roots: Array) -> Array:
        """The mean of X or of y, weighted by the squares of `roots`."""
        backend = self.backend
        total = nonzero(backend, self.weight_root if roots is self.roots else norm(backend, roots))

        def of_block(rows: slice, block: Array) -> Array:
            share = backend.cast(backend.square(roots[..., rows, :] / total), self.dtype)
            return backend.inner(share, self.present(block, rows))

        if self.primal:
            return self._add_blocks(lambda s: of_block(s, values[..., s, :]), self.spans())
        blocks = spans(values.shape[-1], self.spans()[0].stop)
        return join(backend, [of_block(ALL, values[..., s]) for s in blocks], -1)

    @cached_property
    def means(self) -> tuple[Array, Array]:
        """The weighted means of X and y, as rows."""
        return self.average(self.problem.X, self.roots), self.average(self.problem.y, self.roots)

    @cached_property
    def shifts(self) -> tuple[Array, Array] | tuple[None, None]:
        """What is subtracted from each row of X and y. The intercept absorbs any such shift."""
        if not self.options.intercept:
            return None, None
        if self.trust is None:
            return self.means
        return self.average(self.problem.X, self.trust), self.average(self.problem.y, self.trust)

    @cached_property
    def trust(self) -> Array | None:
        """The roots of the weights that give the shifts, if those are not the means."""
        if self.tall or self.primal or not self.options.intercept:
            return None
        # The dual form is accurate row by row, so a huge row must not leak into the small ones.
        xp = self.xp
        peaks = (
            xp.max(xp.abs(self.present(self._raw(s))), axis=-1, keepdims=True) for s in self.spans()
        )
        peak = pairwise(xp.maximum, peaks)
        if self.alpha is not None:
            peak = xp.maximum(peak, xp.sqrt(self.alpha) / nonzero(self.backend, self.roots))
        counted = (peak > 0) & (self.roots > 0)
        least = xp.min(xp.where(counted, peak, xp.inf), axis=-2, keepdims=True)
        trust = xp.where(counted, least / peak, xp.where(self.roots > 0, xp.ones_like(peak), 0.0))
        return self.backend.constant(trust)

    @cached_property
    def shift_norms(self) -> Array | None:
        """The norm that centring took from each column (primal) or row (dual), as a column."""
        shift = self.shifts[0]
        if shift is None:
            return None
        if self.primal:
            return self.weight_root * self.xp.abs(shift.mT)
        return self.roots * norm(self.backend, shift, -1)

    def centring_spares_rows(self) -> Array:
        """Whether each row of a wide problem keeps its digits when the mean is subtracted."""
        backend, weights = self.backend, self.roots * self.roots
        own = weights * backend.row_squares(backend.cast(self.problem.X, self.dtype))
        own = own if self.alpha is None else own + self.alpha
        swamped = weights * backend.row_squares(self.means[0]) > SMALL_ROW * own
        return ~self.xp.any(swamped, axis=-2, keepdims=True)

    def sound(self, diagonal: Array) -> Array | bool:
        """Whether A stands for the problem to the contract, given its Gram matrix's diagonal."""
        if self.options.intercept and self.primal and not self.tall:
            return self.centring_spares_rows()
        return True

    def intercept(self, coef: Array) -> Array:
        """The intercept that goes with `coef`, up to the rounding of the means."""
        x_mean, y_mean = self.means
        return y_mean - self.backend.long_product(x_mean, coef)

    # Blocks

    def _standardised(self, values: Array, rows: slice, shift: Array | None) -> Array:
        values = self.present(values, rows)
        if shift is None and self.weights is None:
            return self.backend.packed(values)
        if shift is not None:
            values = values - shift
        return values if self.weights is None else values * self.roots[..., rows, :]

    def block(self, span: slice = ALL) -> Array:
        """Some rows of A in the primal form, or some columns in the dual."""
        shift = self.shifts[0]
        if self.primal:
            return self._standardised(self._raw(span), span, shift)
        return self._standardised(self._raw(span), ALL, None if shift is None else shift[..., span])

    def targets(self, rows: slice = ALL) -> Array:
        """Some rows of b."""
        return self._standardised(self.problem.y[..., rows, :], rows, self.shifts[1])

    # Passes over the data

    def gram_spans(self) -> list[slice]:
        """Long blocks, as a symmetric product is slow on short ones."""
        plain = self.weights is None and not self.options.intercept
        if plain and self.problem.X.dtype == self.dtype:
            corner = self._raw(slice(min(2, self.length)))
            if self.backend.packed(corner) is corner:
                return self.spans(self.backend.longest_product // 2)
        return self.spans(min(self.order, self.length // 24))

    def moments(self, coef: Array | None = None, *, gram: bool = False) -> Moments:
        """One pass in the primal form. The first is the one without `coef`."""
        backend = self.backend

        def of_block(span: slice) -> Moments:
            a, residual = self.block(span), self.targets(span)
            if coef is not None:
                residual = backend.less_product(residual, a, coef)
            level = None
            if self.options.intercept:
                level = backend.inner(backend.cast(self.roots[..., span, :], self.dtype), residual)
            return Moments(backend.gram(a) if gram else None, *backend.moments(a, residual), level)

        blocks = self.gram_spans() if gram else self.spans()
        return self._add_blocks(of_block, blocks)

    def gram(self) -> Array:
        """`A.mH @ A` in the primal form, and `A @ A.mH` in the dual."""
        axis = -2 if self.primal else -1
        return self._add_blocks(lambda s: self.backend.gram(self.block(s), axis), self.gram_spans())

    def _add_blocks(self, function: Callable[[Any], T], blocks: list[slice]) -> T:
        breadth, large = self.batch[0] * self.order, self.order**2 > self.backend.piece
        return self.backend.add_spans(function, blocks, breadth, large)

    def projected_gram(self, factor: Array) -> Array:
        """The Gram matrix of `A @ factor`, for a tall problem."""
        backend = self.backend
        return pairwise(
            operator.add,
            (backend.gram(backend.matmul(self.block(s), factor)) for s in self.spans()),
        )

    def advance(self, coef: Array | None, dual: Array, *, predict: bool) -> tuple[Array, Array]:
        """One pass in the dual form: add `A.mH @ dual` to `coef`, and multiply that by A."""
        backend = self.backend
        parts, products = [], []
        for span in self.spans():
            a = self.block(span)
            part = backend.inner(a, dual)
            parts.append(part if coef is None else coef[..., span, :] + part)
            if predict:
                products.append(backend.long_product(a, parts[-1]))
        return join(backend, parts, -2), pairwise(operator.add, products) if predict else None

    def fitted(self, coef: Array) -> Array:
        """`A @ coef`."""
        if self.primal:
            return self.backend.matmul(self.block(), coef)
        parts = (self.backend.matmul(self.block(s), coef[..., s, :]) for s in self.spans())
        return pairwise(operator.add, parts)

    def less_fitted(self, b: Array, coef: Array, rows: slice) -> Array:
        """`b - A @ coef`, for some rows in the primal form, or all of them in the dual."""
        if self.primal:
            return self.backend.less_product(b, self.block(rows), coef)
        return b - self.fitted(coef)

    def residual_norm(self, coef: Array | None, *, centre: bool) -> Array:
        """The norm of `b - A @ coef`, or of b. `centre` takes it about its weighted mean."""
        backend = self.backend
        unit = backend.cast(self.roots / nonzero(backend, self.weight_root), self.dtype)
        # Without an intercept b has not been centred, and its mean may dwarf the rest.
        offset = self.means[1] if centre and not self.options.intercept else self.shifts[1]

        def of_rows(rows: slice, y: Array, offset: Array | None, coef: Array | None) -> Any:
            residual = self._standardised(y[..., rows, :], rows, offset)
            if coef is not None:
                residual = self.less_fitted(residual, coef, rows)
            return norm(backend, residual), backend.inner(unit[..., rows, :], residual)

        arrays, count = (self.problem.y, offset, coef), math.prod(self.batch) * self.rows
        if self.problem.y.shape[-1] > self.rows and count * self.order < backend.piece:
            # Many targets of a small design are cut apart, and not their rows.
            most = backend.piece // (CACHED * count)
            size, level = backend.in_blocks(partial(of_rows, ALL), arrays, -1, most)
        else:
            blocks = self.spans() if self.primal else [ALL]
            norms, levels = zip(*(of_rows(rows, *arrays) for rows in blocks), strict=True)
            size, level = (
                norm(backend, join(backend, list(norms), -2)),
                pairwise(operator.add, levels),
            )
        return self.less_level(size, level) if centre else size

    def less_level(self, size: Array, level: Array) -> Array:
        """A norm, less the part `level` along the intercept's column that rounding left there."""
        rest = 1 - self.backend.square(level / nonzero(self.backend, size))
        return size * root(self.backend, self.xp.where(rest < 0, 0.0, rest))
