"""What eager backends share on an accelerator: never waiting for it without need, and no loops
over the matrices of a stack."""

import math
from typing import Any

from lsq_xp._backends import stacked
from lsq_xp._backends.base import IndexedBackend
from lsq_xp._cost.sizes import Traits
from lsq_xp._problem import Array, spans
from lsq_xp._status import DOUBTFUL

# The largest order for which cuSOLVER has a batched SVD.
BATCHED_SVD = 32
# Its batched `eigh` is reported to fail on stacks of twice this many.
BATCHED_EIGH = 2**14


class DeviceBackend(IndexedBackend):
    """An instance serves one call."""

    piece = 2**26
    looks = False
    most_refined = 0.0  # testing for convergence would wait for the device
    routes: tuple[str, ...] = "blocks", "shared"  # and so would the QR rung's test of rank

    def __init__(self, xp: Any, device: Any) -> None:
        super().__init__(xp, device)
        self._counted: dict[int, int] = {}

    def traits(self) -> Traits:
        return super().traits()._replace(kind="gpu")

    def certainly(self, condition: Array) -> bool:
        return False

    def may_hold_nan(self, array: Array) -> bool:
        return True

    def tally(self, status: Array, settled: bool = False) -> dict[int, int]:
        # When the ladder finds nothing in doubt, the report that follows needs no second look.
        whole = sum(self._counted.values()) == math.prod(status.shape)
        if not (settled and whole and DOUBTFUL not in self._counted):
            with self.context():
                codes = self.cast(self.arange(len(self.CODES)) + self.CODES[0], status.dtype)
                found = self.xp.reshape(status, (1, -1)) == codes[:, None]
                counts = self.xp.count_nonzero(found, axis=1).tolist()
            self._counted = {code: n for code, n in zip(self.CODES, counts, strict=True) if n}
        return self._counted

    def in_doubt(self, status: Array) -> bool:
        return not self.concrete(status) or DOUBTFUL in self.tally(status)

    def qr(self, a: Array) -> tuple[Array, Array]:
        if not is_single(a):
            return stacked.householder(self, a, basis=True)
        q, r = self.xp.linalg.qr(self.xp.reshape(a, a.shape[-2:]))
        return like(self.xp, q, a), like(self.xp, r, a)

    def triangle(self, a: Array) -> Array:
        return self.qr(a)[1] if is_single(a) else stacked.householder(self, a, basis=False)[1]

    def svd(self, a: Array) -> tuple[Array, Array, Array]:
        if a.shape[-1] <= BATCHED_SVD:
            return super().svd(a)
        if not is_single(a):
            return stacked.jacobi(self, a)
        u, values, vh = super().svd(self.xp.reshape(a, a.shape[-2:]))
        return like(self.xp, u, a), self.xp.reshape(values, a.shape[:-1]), like(self.xp, vh, a)

    def eigh(self, a: Array) -> tuple[Array, Array]:
        xp, order = self.xp, a.shape[-1]
        if is_single(a):  # a stack, even of one, would get Jacobi's method
            values, vectors = super().eigh(xp.reshape(a, (order, order)))
        else:
            stack = xp.reshape(a, (-1, order, order))
            parts = [xp.linalg.eigh(stack[s, ...]) for s in spans(stack.shape[0], BATCHED_EIGH)]
            values, vectors = (xp.concat(list(own)) for own in zip(*parts, strict=True))
        return xp.reshape(values, a.shape[:-1]), xp.reshape(vectors, a.shape)


def is_single(a: Array) -> bool:
    """Whether a stack is one matrix, which a library's unbatched routine does best."""
    return math.prod(a.shape[:-2]) == 1


def like(xp: Any, matrix: Array, stack: Array) -> Array:
    """A result with the batch axes of the stack that it came from."""
    return xp.reshape(matrix, (*stack.shape[:-2], *matrix.shape[-2:]))
