"""Derivatives of a solution, from the optimality condition and the factor already made.

`tangents` is linear in the changes, and otherwise made of the inputs and outputs of the solver. JAX
uses it as it is and PyTorch transposes it. Since it also gives the change of the factor, it can
itself be differentiated, to any order. No decomposition is, so repeated singular values are no
special case. A rank-deficient problem is differentiated at fixed rank.

Only `F @ F.mH` has a meaning, so the change of the factor F is one of many that are equally right.
"""

from collections.abc import Callable

from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array, Options, Problem, Solution
from lsq_xp._solver.arrays import nonzero
from lsq_xp._solver.design import Design
from lsq_xp._solver.outcome import full_rank
from lsq_xp._status import INVALID_DATA


def harmless(backend: Backend, options: Options, problem: Problem) -> Problem:
    """The problem with zeros for the values that make it fail, which would reach its neighbours."""
    xp = backend.xp

    def cleaned(array: Array | None, *, signed: bool, gaps: bool) -> Array | None:
        if array is None:
            return None
        keep = xp.isfinite(array) if signed else xp.isfinite(array) & (array >= 0)
        if backend.certainly(keep):
            return array
        return xp.where(keep | xp.isnan(array) if gaps else keep, array, 0.0)

    X, y, weights, alpha = problem
    return Problem(
        cleaned(X, signed=True, gaps=options.omit),
        cleaned(y, signed=True, gaps=options.omit),
        cleaned(weights, signed=False, gaps=False),
        cleaned(alpha, signed=False, gaps=False),
    )


def tangents(
    backend: Backend, options: Options, problem: Problem, solution: Solution, change: Problem
) -> tuple[Array, Array, Array | None]:
    """The changes of `coef`, `intercept` and, if the options ask, `factor`.

    A change that is `None` is zero.
    """
    cleaned = harmless(backend, options, problem)
    if problem.weights is None and not (options.intercept or options.omit):
        cleaned = cleaned._replace(X=problem.X)  # no copy is needed, as `_Terms` masks its products
    terms = _Terms(Design(backend, options, cleaned, options.bits), solution, change)
    xp, design = backend.xp, terms.design
    coef, factor, pull = (terms.tall if design.tall else terms.wide)(options.factor)
    intercept = xp.zeros_like(solution.intercept)
    if options.intercept:
        level = backend.inner(terms.unit, pull) / nonzero(backend, design.weight_root)
        intercept = level - backend.matmul(design.means[0], coef)
    return (
        xp.where(terms.failed, 0.0, coef),
        xp.where(terms.failed, 0.0, intercept),
        None if factor is None else xp.where(terms.all_failed, 0.0, factor),
    )


class _Terms:
    """The problem `A @ coef = b` of a `Design`, with its changes on the same scale."""

    def __init__(self, design: Design, solution: Solution, change: Problem) -> None:
        self.design, self.backend = design, design.backend
        backend, xp = design.backend, design.xp
        self.failed = solution.status >= INVALID_DATA
        self.all_failed = xp.all(self.failed, axis=-1, keepdims=True)
        self.coef = xp.where(self.failed, 0.0, solution.coef)
        self.factor = xp.where(self.all_failed, 0.0, solution.factor)
        rank = xp.max(solution.rank, axis=-1, keepdims=True)
        self.deficient = (rank < full_rank(design)) & ~self.all_failed
        self.a, self.b = design.block(), design.targets()
        self.unit = backend.cast(design.roots / nonzero(backend, design.weight_root), design.dtype)

        def weighted(array: Array | None) -> Array | None:
            return None if array is None else design.present(array) * design.roots

        self.d_a, self.d_alpha = weighted(change.X), change.alpha
        # The change of the residual at fixed coefficients.
        self.drift = xp.zeros_like(self.b) if change.y is None else weighted(change.y)
        if self.d_a is not None:
            self.drift = self.drift - backend.matmul(self.d_a, self.coef)
        self.growth = None  # of each weight, relative to itself
        if change.weights is not None:
            self.growth = xp.where(
                design.weights == 0, 0.0, change.weights / nonzero(backend, design.weights)
            )

    def _times(self, vectors: Array, *, adjoint: bool = False) -> Array:
        """`A @ vectors`, or with `A.mH`. Masked on both sides, so NaN passes neither way."""
        xp, product = self.design.xp, self.backend.inner if adjoint else self.backend.matmul
        return xp.where(
            self.all_failed, 0.0, product(self.a, xp.where(self.all_failed, 0.0, vectors))
        )

    def _back(self, vectors: Array) -> Array:
        return self._times(vectors, adjoint=True)

    def _centred(self, vectors: Array) -> Array:
        if not self.design.options.intercept:
            return vectors
        return vectors - self.unit * self.backend.inner(self.unit, vectors)

    def _residual(self) -> Array:
        return self._centred(self.b - self._times(self.coef))

    def _solve(self, vectors: Array) -> Array:
        return self.backend.matmul(self.factor, self.backend.inner(self.factor, vectors))

    def _if_deficient(self, compute: Callable[[], Array], rows: int, columns: int) -> Array:
        """A term that is zero at full rank, and is then not computed."""
        backend, design = self.backend, self.design
        zeros = backend.full((*design.batch, rows, columns), 0.0, design.dtype)
        return backend.when(self.deficient, compute, zeros)

    def tall(self, with_factor: bool) -> tuple[Array, Array | None, Array]:
        """With S the inverse of `A.mH @ A + alpha`, the condition is `A.mH @ r = alpha * coef`."""
        backend, d_a, coef, factor = self.backend, self.d_a, self.coef, self.factor
        matmul, inner, order = backend.matmul, backend.inner, self.design.order

        def outside() -> Array:
            return backend.eye(order, coef.dtype) - matmul(
                factor, backend.adjoint(self._back(self._times(factor)))
            )

        null = None if d_a is None else self._if_deficient(outside, order, order)

        def turned(vectors: Array) -> Array:
            """How vectors of the row space move as that space turns."""
            image = self._if_deficient(
                lambda: self._times(self._solve(vectors)), self.design.rows, vectors.shape[-1]
            )
            return matmul(null, inner(d_a, image))

        residual = self._residual()
        pull = self.drift if self.growth is None else self.drift + self.growth * residual
        force = self._back(pull)
        if self.d_alpha is not None:
            force = force - self.d_alpha * coef
        d_coef = (
            self._solve(force)
            if d_a is None
            else self._solve(force + inner(d_a, residual)) + turned(coef)
        )
        if not with_factor:
            return d_coef, None, pull

        basis, stretch = self._times(factor), self._penalty_stretch()
        if self.growth is not None:
            stretch = stretch + inner(basis, self.growth * basis)
        if d_a is None:
            return d_coef, -matmul(factor, stretch) / 2, pull
        cross = inner(matmul(d_a, factor), basis)
        return (
            d_coef,
            turned(factor) - matmul(factor, stretch + cross + backend.adjoint(cross)) / 2,
            pull,
        )

    def _penalty_stretch(self) -> Array:
        """The penalty's part of `F.mH @ (change of the Gram matrix) @ F`."""
        if self.d_alpha is None:
            return self.design.xp.zeros_like(self.factor)
        return self.d_alpha * self.backend.inner(self.factor, self.factor)

    def wide(self, with_factor: bool) -> tuple[Array, Array | None, Array]:
        """With T the inverse of `A @ A.mH + alpha`, `coef = A.mH @ dual` for `dual = T @ b`."""
        backend, d_a, factor, alpha, xp = (
            self.backend,
            self.d_a,
            self.factor,
            self.design.alpha,
            self.design.xp,
        )
        matmul, inner = backend.matmul, backend.inner
        dual = self._solve(self.b)
        # The residual is alpha * dual, plus what dependent rows leave unreachable.
        reached = xp.zeros_like(dual) if alpha is None else alpha * dual
        unreachable = self._if_deficient(lambda: self._residual() - reached, *dual.shape[-2:])
        pull = (
            self.drift
            if self.growth is None
            else self.drift + self.growth * (reached + unreachable)
        )
        force = pull if self.d_alpha is None else pull - self.d_alpha * dual
        direct = xp.zeros_like(self.coef)
        if d_a is not None:
            direct = inner(d_a, dual)
            force = force - self._times(direct) + self._solve(self._times(inner(d_a, unreachable)))
        d_coef = direct + self._back(self._solve(force))
        if not with_factor:
            return d_coef, None, pull

        stretch, basis = self._penalty_stretch(), self._back(factor)
        grown = turn = xp.zeros_like(factor) if self.growth is None else self.growth * factor
        if alpha is not None:
            stretch = stretch - alpha * inner(factor, grown)
        if d_a is not None:
            cross = inner(inner(d_a, factor), basis)
            stretch = stretch + cross + backend.adjoint(cross)
            turn = turn + matmul(matmul(d_a, basis), inner(factor, factor))
        turn = xp.where(self.deficient, turn, 0.0)  # of the column space
        turned = self._centred(turn - self._times(self._back(self._solve(turn))))
        return d_coef, turned - (grown + matmul(factor, stretch)) / 2, pull
