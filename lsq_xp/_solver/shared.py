"""Problems that share one design and differ in their weights or gaps.

Their matrices A are never built. Every product is taken with the one design, for the whole batch at
once, and the weights and means are applied to the vectors on either side of it. The dual Gram
matrix is formed once, and the primal ones are one product of the weights with outer products.
"""

from functools import cached_property
from typing import NamedTuple

from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array, Options, Problem
from lsq_xp._solver.arrays import nonzero
from lsq_xp._solver.design import ALL, Design, Moments
from lsq_xp._solver.limits import LARGEST_SHIFT, gram_limits


class Common(NamedTuple):
    """What is worked out once from the design."""

    shift: Array  # (1, M) the plain mean, with an intercept
    base: Array  # (N, M) the design less that, with zeros in the rows that are not sound
    sound: Array  # (N, 1) rows whose squares are finite and in range
    products: Array  # (N, N) `base @ base.mH`, or (N, M * M) the outer product of each row


def common(backend: Backend, options: Options, X: Array) -> Common:
    xp, X = backend.xp, backend.cast(X[..., :, :][0, 0, ...], options.dtype)
    largest = gram_limits(options.bits, options.bits, 0.0, inverse=False).largest
    sound = backend.row_squares(X) <= largest
    base, shift = xp.where(sound, X, 0.0), backend.full((1, X.shape[-1]), 0.0, X.dtype)
    if options.intercept:
        shift = backend.total(base) / nonzero(backend, backend.total(backend.cast(sound, X.dtype)))
        base = xp.where(sound, base - shift, 0.0)
    if options.method == "dual":
        return Common(shift, base, sound, backend.gram(base, -1))
    outer = backend.conj(base)[:, :, None] * base[:, None, :]
    return Common(shift, base, sound, xp.reshape(outer, (X.shape[0], -1)))


class SharedDesign(Design):
    def __init__(
        self, backend: Backend, options: Options, problem: Problem, common: Common, *, larger: bool
    ) -> None:
        super().__init__(backend, options, problem, options.bits, larger=larger)
        self.common = common

    def spans(self, least: int = 1, *, targets: bool = True) -> list[slice]:
        return [ALL]

    def _product(self, matrix: Array, vectors: Array, axis: int = -1) -> Array:
        """`matrix @ vectors`, or `matrix.T @ vectors` over axis -2, as one product."""
        xp, (*batch, length, targets) = self.xp, vectors.shape
        rows = xp.reshape(self.backend.cast(vectors.mT, matrix.dtype), (-1, length))
        product = self.backend.long_product(rows, matrix, (-1, axis))
        return xp.reshape(product, (*batch, targets, -1)).mT

    @cached_property
    def _share(self) -> Array:
        share = self.backend.square(self.roots / nonzero(self.backend, self.weight_root))
        return self.backend.cast(share, self.dtype)

    @cached_property
    def _offset(self) -> Array:
        """The weighted mean of the base, as a row."""
        return self._product(self.common.base, self._share, -2).mT

    @cached_property
    def means(self) -> tuple[Array, Array]:
        y_mean = self.backend.inner(self._share, self.present(self.problem.y))
        return self.common.shift + self._offset, y_mean

    @cached_property
    def shifts(self) -> tuple[Array, Array] | tuple[None, None]:
        return self.means if self.options.intercept else (None, None)

    def fitted(self, coef: Array) -> Array:
        fitted = self._product(self.common.base, coef)
        if self.options.intercept:
            fitted = fitted - self.backend.long_product(self._offset, coef)
        return fitted * self.roots

    def less_fitted(self, b: Array, coef: Array, rows: slice) -> Array:
        return b - self.fitted(coef)

    def _back(self, vectors: Array) -> Array:
        """`A.mH @ vectors`."""
        backend, vectors = self.backend, vectors * self.roots
        back = self._product(backend.conj(self.common.base), vectors, -2)
        if self.options.intercept:
            back = back - backend.adjoint(self._offset) * backend.total(vectors)
        return back

    def gram(self) -> Array:
        backend, products, roots = self.backend, self.common.products, self.roots
        if self.primal:
            gram = self._product(products, roots * roots, -2)
            gram = self.xp.reshape(gram, (*gram.shape[:2], self.order, self.order))
            if not self.options.intercept:
                return gram
            taken = self._offset * self.weight_root
            return gram - backend.adjoint(taken) * taken
        if self.options.intercept:
            pull = self._product(products, self._share)
            pull = pull - backend.inner(self._share, pull) / 2
            products = products - pull - backend.adjoint(pull)
        return products * roots * roots.mT

    def moments(self, coef: Array | None = None, *, gram: bool = False) -> Moments:
        backend, residual = self.backend, self.targets()
        if coef is not None:
            residual = residual - self.fitted(coef)
        return Moments(
            gram=self.gram() if gram else None,
            gradient=self._back(residual),
            misfit=backend.squares(residual),
            magnitude=backend.total(self.xp.abs(residual)),
            level=backend.total(self.roots * residual) if self.options.intercept else None,
        )

    def projected_gram(self, factor: Array) -> Array:
        # Squaring loses nothing here, as this design serves only the Gram rung.
        return self.backend.inner(factor, self.backend.matmul(self.gram(), factor))

    def advance(self, coef: Array | None, dual: Array, *, predict: bool) -> tuple[Array, Array]:
        coef = self._back(dual) if coef is None else coef + self._back(dual)
        return coef, self.fitted(coef) if predict else None

    def sound(self, diagonal: Array) -> Array:
        """The base must hold every usable row, and its mean must not dwarf what centring leaves."""
        backend, xp, weights = self.backend, self.xp, self.roots * self.roots
        sound = xp.all(self.common.sound | (self.roots == 0), axis=-2, keepdims=True)
        if not self.options.intercept:
            return sound
        if not self.tall:
            taken = weights * backend.row_squares(self._offset)
            sound = sound & self.centring_spares_rows()
        else:
            taken = backend.square(self._offset.mT * self.weight_root)
        if self.larger:  # the diagonal runs along the rows, and the contract along the columns
            diagonal = self._product(backend.square(self.common.base), weights, -2)
            diagonal = diagonal - taken + self.alpha
        return sound & ~xp.any(taken > LARGEST_SHIFT * diagonal, axis=-2, keepdims=True)
