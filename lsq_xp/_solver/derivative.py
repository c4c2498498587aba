"""Derivatives of a solution, from the optimality condition and the factor already made.

`tangents` is linear in the changes, and otherwise made of the inputs and outputs of the solver. JAX
uses it as it is and PyTorch transposes it. Since it also gives the change of the factor, it can
itself be differentiated, to any order. No decomposition is, so repeated singular values are no
special case. A rank-deficient problem is differentiated at fixed rank.

Only `F @ F.mH` has a meaning, so the change of the factor F is one of many that are equally right.
"""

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
) -> tuple[Array, Array, Array]:
    """The changes of `coef`, `intercept` and `factor`. A change that is `None` is zero."""
    terms = _Terms(
        Design(backend, options, harmless(backend, options, problem), options.bits),
        solution,
        change,
    )
    xp, design = backend.xp, terms.design
    coef, factor, pull = terms.tall() if design.tall else terms.wide()
    intercept = xp.zeros_like(solution.intercept)
    if options.intercept:
        level = backend.inner(terms.unit, pull) / nonzero(backend, design.weight_root)
        intercept = level - backend.matmul(design.means[0], coef)
    return (
        xp.where(terms.failed, 0.0, coef),
        xp.where(terms.failed, 0.0, intercept),
        xp.where(terms.all_failed, 0.0, factor),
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
        self.deficient = xp.max(solution.rank, axis=-1, keepdims=True) < full_rank(design)
        self.a = design.block()
        self.unit = backend.cast(design.roots / nonzero(backend, design.weight_root), design.dtype)

        def weighted(array: Array | None) -> Array | None:
            return None if array is None else design.present(array) * design.roots

        self.d_a, self.d_alpha = weighted(change.X), change.alpha
        # The change of the residual at fixed coefficients.
        self.drift = xp.zeros_like(self.a[..., :1]) if change.y is None else weighted(change.y)
        if self.d_a is not None:
            self.drift = self.drift - backend.matmul(self.d_a, self.coef)
        self.growth = None  # of each weight, relative to itself
        if change.weights is not None:
            self.growth = xp.where(
                design.weights == 0, 0.0, change.weights / nonzero(backend, design.weights)
            )

    def _centred(self, vectors: Array) -> Array:
        if not self.design.options.intercept:
            return vectors
        return vectors - self.unit * self.backend.inner(self.unit, vectors)

    def _residual(self) -> Array:
        return self._centred(self.design.targets() - self.backend.matmul(self.a, self.coef))

    def _solve(self, vectors: Array) -> Array:
        return self.backend.matmul(self.factor, self.backend.inner(self.factor, vectors))

    def _if_deficient(self, array: Array) -> Array:
        return self.design.xp.where(self.deficient, array, 0.0)

    def tall(self) -> tuple[Array, Array, Array]:
        """With S the inverse of `A.mH @ A + alpha`, the condition is `A.mH @ r = alpha * coef`."""
        a, d_a, coef, factor = self.a, self.d_a, self.coef, self.factor
        matmul, inner = self.backend.matmul, self.backend.inner
        residual, basis, squared = self._residual(), matmul(a, factor), inner(factor, factor)
        pull = self.drift if self.growth is None else self.drift + self.growth * residual
        force, stretch = inner(a, pull), self.design.xp.zeros_like(factor)
        if self.growth is not None:
            stretch = stretch + inner(basis, self.growth * basis)
        if self.d_alpha is not None:
            force, stretch = force - self.d_alpha * coef, stretch + self.d_alpha * squared
        if d_a is None:
            return self._solve(force), -matmul(factor, stretch) / 2, pull

        cross = inner(matmul(d_a, factor), basis)
        stretch = stretch + cross + self.backend.adjoint(cross)

        def turned(vectors: Array) -> Array:
            """How vectors in the row space move as that space turns."""
            image = inner(d_a, matmul(a, self._solve(self._if_deficient(vectors))))
            return image - self._solve(inner(a, matmul(a, image)))

        d_coef = self._solve(force + inner(d_a, residual)) + turned(coef)
        return d_coef, turned(factor) - matmul(factor, stretch) / 2, pull

    def wide(self) -> tuple[Array, Array, Array]:
        """With T the inverse of `A @ A.mH + alpha`, `coef = A.mH @ dual` for `dual = T @ b`."""
        a, d_a, factor, alpha, xp = self.a, self.d_a, self.factor, self.design.alpha, self.design.xp
        matmul, inner = self.backend.matmul, self.backend.inner
        dual, basis = self._solve(self.design.targets()), inner(a, factor)
        # The residual is alpha * dual, plus what dependent rows leave unreachable.
        residual = unreachable = self._if_deficient(self._residual())
        if alpha is not None:
            residual = xp.where(self.deficient, residual, alpha * dual)
            unreachable = residual - alpha * dual
        pull = self.drift if self.growth is None else self.drift + self.growth * residual

        force, stretch, d_factor = pull, xp.zeros_like(factor), xp.zeros_like(factor)
        direct = xp.zeros_like(self.coef)
        turn = xp.zeros_like(factor)  # of the column space
        if self.d_alpha is not None:
            force, stretch = (
                force - self.d_alpha * dual,
                stretch + self.d_alpha * inner(factor, factor),
            )
        if self.growth is not None:
            turn = self.growth * factor
            d_factor = -turn / 2
            if alpha is not None:
                stretch = stretch - alpha * inner(factor, turn)
        if d_a is not None:
            direct = inner(d_a, dual)
            force = force - matmul(a, direct) + self._solve(matmul(a, inner(d_a, unreachable)))
            cross = inner(inner(d_a, factor), basis)
            stretch = stretch + cross + self.backend.adjoint(cross)
            turn = turn + matmul(matmul(d_a, basis), inner(factor, factor))
        turn = self._if_deficient(turn)
        d_factor = d_factor + self._centred(turn - matmul(a, inner(a, self._solve(turn))))
        return direct + inner(a, self._solve(force)), d_factor - matmul(factor, stretch) / 2, pull
