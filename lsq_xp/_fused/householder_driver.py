"""Running the QR kernel on a stack of NumPy matrices."""

from collections.abc import Callable

import numpy as np

from lsq_xp import _threads
from lsq_xp._fused.householder import factor_stack
from lsq_xp._fused.job import JOB
from lsq_xp._fused.lanes import WIDTH
from lsq_xp._fused.memory import aligned, point
from lsq_xp._problem import Array, spans

# Elements in a task: enough to hide the Python around it.
TASK = 2**15


def qr(a: np.ndarray, threads: int, *, basis: bool) -> tuple[Array, np.ndarray]:
    """The reduced Q, if asked for, and R of tall matrices of float64."""
    *batch, rows, columns = a.shape
    stack, height = a.reshape(-1, rows, columns), -(-rows // WIDTH)
    pitch = height | 1  # which keeps four columns out of the same cache sets
    q = np.empty((len(stack), columns, height * WIDTH)) if basis else None
    r = np.zeros((len(stack), columns, -(-columns // WIDTH) * WIDTH))

    def start() -> Callable[[slice], None]:
        job, scratch = np.zeros(1, JOB)[0], aligned((columns + 7) * pitch + columns)
        job["rows"], job["columns"], job["pitch"] = rows, columns, pitch
        job["diagonal"] = len(scratch) - columns
        for name, array in ("X", stack.mT), ("square", r), ("coef", q):
            if array is not None:
                point(job, name, array)
        return lambda span: factor_stack(job, scratch.ctypes.data, span.start, span.stop)

    _threads.run(start, spans(len(stack), TASK // (rows * columns)), threads)
    triangle = r[..., :columns].mT.reshape(*batch, columns, columns)
    return None if q is None else q[..., :rows].mT.reshape(a.shape), triangle
