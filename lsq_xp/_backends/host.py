"""What backends share when their arrays are in host memory: the fused CPU kernels."""

import sys
from typing import Any

import numpy as np

from lsq_xp._backends.base import IndexedBackend
from lsq_xp._fused import choice
from lsq_xp._problem import Array, Options, Problem, Solution, tree_map
from lsq_xp._solver.cholesky import constrain
from lsq_xp._solver.design import Design


class HostBackend(IndexedBackend):
    def host_view(self, array: Array) -> np.ndarray:
        """The same memory as a NumPy array."""
        return np.asarray(array)

    def from_host(self, array: np.ndarray) -> Array:
        return array

    def threads(self) -> int:
        """The library's own limit on threads."""
        return sys.maxsize

    def careful_bits(self, bits: int) -> int:
        return 64

    def fused(self, options: Options, problem: Problem) -> Solution | None:
        if self.is_complex(options.dtype) or not choice.batch_kernel_pays(options, problem):
            return None
        from lsq_xp._fused import batch_driver

        found = batch_driver.solve(options, tree_map(self.host_view, problem), self.threads())
        solution: Solution = tree_map(self.from_host, found)
        if solution.factor is None or problem.tall or not options.intercept:
            return solution
        design = Design(self, options, problem, options.bits)
        return solution._replace(factor=constrain(design, solution.factor))

    def batch_piece(self, problem: Problem, options: Options) -> int:
        # The sweep kernel copies nothing, and needs many rows to keep its threads busy.
        return self.piece * (256 if self._sweeps(options, problem) else 1)

    def _sweeps(self, options: Options, problem: Problem) -> bool:
        return not self.is_complex(options.dtype) and choice.sweep_kernel_pays(options, problem)

    def swept(self, options: Options, problem: Problem) -> Any:
        if not self._sweeps(options, problem):
            return None
        from lsq_xp._fused.sweep_design import SweepDesign

        return SweepDesign(self, options, problem)
