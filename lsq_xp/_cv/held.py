"""A design that is held whole, with its Gram matrix, to be solved for many targets and alphas."""

from functools import cached_property

from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array, Options, Problem, Solution
from lsq_xp._solver import ladder
from lsq_xp._solver.design import ALL, Design, Moments
from lsq_xp._solver.gram import solve_gram


class Held:
    """`bits` is the precision that it is held in. Its gaps have become weights of zero."""

    def __init__(self, backend: Backend, options: Options, problem: Problem, bits: int) -> None:
        if options.omit:
            problem = problem._replace(weights=Design(backend, options, problem, bits).weights)
        self.backend, self.options, self.problem = backend, options._replace(omit=False), problem
        self.design = design = Design(
            backend, self.options, problem._replace(y=problem.y[..., :1]), bits
        )
        self.a = design.block()
        # Under tracing, nothing may first be worked out inside a loop.
        names = "usable", "weights", "roots", "count", "weight_root", "trust", "shift_norms"
        self.known = {name: getattr(design, name) for name in names}
        self.x_mean = design.means[0] if options.intercept else None

    @cached_property
    def gram(self) -> Array:
        return self.backend.gram(self.a, -2 if self.design.tall else -1)

    def targets(self, y: Array) -> Array:
        return _Posed(self, self.options, y, None).targets()

    def solve(self, options: Options, y: Array, alpha: Array) -> Solution:
        """`ladder.unmeasured`. Where it can, it does not form the Gram matrix again."""
        backend, problem = self.backend, self.problem._replace(y=y, alpha=alpha)
        options = options._replace(omit=False)
        if not backend.differentiates(problem):
            solution = solve_gram(_Posed(self, options, y, alpha))
            if not backend.in_doubt(solution.status):
                return solution
        return ladder.unmeasured(backend, options, problem)


class _Posed(Design):
    def __init__(self, held: Held, options: Options, y: Array, alpha: Array | None) -> None:
        problem = held.problem._replace(y=y, alpha=alpha)
        super().__init__(held.backend, options, problem, held.design.bits)
        self.held = held
        vars(self).update(held.known)

    @cached_property
    def means(self) -> tuple[Array, Array]:
        return self.held.x_mean, self.average(self.problem.y, self.roots)

    @cached_property
    def shifts(self) -> tuple[Array, Array] | tuple[None, None]:
        if self.trust is None:
            return super().shifts
        return self.held.design.shifts[0], self.average(self.problem.y, self.trust)

    def block(self, span: slice = ALL) -> Array:
        return self.held.a[..., span, :] if self.primal else self.held.a[..., span]

    def gram_spans(self) -> list[slice]:
        return self.spans()

    def gram(self) -> Array:
        return self.held.gram + 0.0  # a copy, which the factorisation may overwrite

    def moments(self, coef: Array | None = None, *, gram: bool = False) -> Moments:
        return super().moments(coef)._replace(gram=self.gram() if gram else None)
