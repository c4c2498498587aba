"""All that the cost model knows of a batch, and of the backend that will solve it."""

import math
from typing import Literal, NamedTuple, Self

from lsq_xp._problem import Method, Options, Problem, batch_shape, natural_method


class Traits(NamedTuple):
    """How a backend works, whatever machine it is on."""

    library: str
    kind: Literal["cpu", "gpu"]
    piece: int  # elements in a temporary
    routes: tuple[str, ...]  # that it has for the first rung
    careful: int = 32  # the fewest bits that it works QR in
    unrolled: int = 0  # the largest order that it factors in a stack without a library call


class Sizes(NamedTuple):
    designs: int
    sharers: int  # problems to a design
    rows: int
    columns: int
    targets: int
    bits: int
    is_complex: bool
    weighted: bool  # by weights or gaps
    reweighted: bool  # and those differ among the problems of a design
    intercept: bool
    factor: bool  # the smaller Gram matrix must be factored, for statistics or derivatives
    stats: bool

    @classmethod
    def of(cls, options: Options, problem: Problem, is_complex: bool) -> Self:
        designs, _, rows, columns = problem.X.shape
        weighing = [
            a for a in (problem.weights, problem.y if options.omit else None) if a is not None
        ]
        return cls(
            designs=designs,
            sharers=math.prod(batch_shape(problem)) // designs,
            rows=rows,
            columns=columns,
            targets=problem.y.shape[-1],
            bits=options.bits,
            is_complex=is_complex,
            weighted=bool(weighing),
            reweighted=any(a.shape[1] > 1 or a.shape[0] > designs for a in weighing),
            intercept=options.intercept,
            factor=options.factor or options.stats,
            stats=options.measure,
        )

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.designs * self.sharers

    @property
    def item(self) -> int:
        """Bytes in an element."""
        return self.bits // (4 if self.is_complex else 8)

    @property
    def natural(self) -> Method:
        return natural_method(self.rows, self.columns)

    def sides(self, method: Method) -> tuple[int, int]:
        """The order of a form's Gram matrix, and the length of the sums that make it."""
        return (self.columns, self.rows) if method == "primal" else (self.rows, self.columns)

    def held(self, route: str, method: Method) -> int:
        """Elements of temporaries for each problem of a piece."""
        order, _ = self.sides(method)
        vectors = (self.rows + self.columns) * self.targets
        covariances = self.stats * self.columns**2 * self.targets
        if route == "shared":
            return 2 * (vectors + self.rows + order**2) + covariances
        if route == "blocks" and self.designs == 1 < self.sharers and not self.reweighted:
            return 4 * order**2 + vectors + covariances  # a ridge path copies no design
        return max(self.rows * (self.columns + self.targets), order**2) + covariances
