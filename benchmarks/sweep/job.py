"""What the sweep times, and how its shapes are drawn."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Job(NamedTuple):
    """Every callable takes `arrays`, and returns coefficients that can be compared."""

    shape: tuple[int, ...]
    arrays: tuple[np.ndarray, ...]
    ours: Callable
    peers: dict[str, Callable]
    jax_peers: dict[str, Callable] | None = None  # or else JAX races the others
    products: float = 0  # multiply-adds that no method avoids
    share: float = 1  # of the batch that the peers fit, for a loop is timed on its first problems
    tolerance: float = 1e3  # in eps


class Draw:
    """Lengths are log-uniform. `scale` changes the longest of them, and nothing else."""

    def __init__(self, seed, dtype, scale=1.0):
        self.lengths, self.values = (np.random.default_rng([i, *seed]) for i in range(2))
        self.dtype, self.scale = dtype, scale

    def between(self, least, most):
        return round(least * (most / least) ** self.lengths.random())

    def rest(self, *others, elements=(2e6, 6e6)):
        """The length that makes an array large, given its others."""
        return max(2, round(self.scale * self.between(*elements) / np.prod(others)))

    def normal(self, *shape):
        return self.values.standard_normal(shape).astype(self.dtype)

    def uniform(self, least, most, *shape):
        return self.values.uniform(least, most, shape).astype(self.dtype)

    def gappy(self, y):
        missing = (self.values.random(y.shape) < 0.15) & (np.arange(y.shape[-1]) > 0)
        return np.where(missing, np.nan, y)

    def design(self, kind):
        """The shape of X."""
        match kind:
            case "small":
                return self.between(30, 300), self.between(2, 8)
            case "batch" | "wide batch":
                order = self.between(2, 16)
                own = order * self.between(3, 16), order
                return self.rest(*own), *(own if kind == "batch" else own[::-1])
            case "broad batch":
                order = self.between(17, 120)
                own = order * self.between(3, 8), order
                return self.rest(*own), *own
            case "square":
                order = self.between(260, 900)
                return round(order * max(self.scale * self.between(12, 40), 11) / 10), order
        order = self.between(4, 300)
        return (self.rest(order), order)[:: 1 if kind == "tall" else -1]

    def series(self, kind):
        """The shape of y."""
        if kind == "batch":
            points = self.between(16, 400)
            return self.rest(points, elements=(1e6, 3e6)), points
        return (self.between(30, 300) if kind == "small" else self.rest(1, elements=(5e5, 2e6)),)
