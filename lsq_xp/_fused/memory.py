"""Filling in a `Job`: where the arrays are, and how a thread's scratch memory is divided."""

from typing import Any

import numpy as np

from lsq_xp._fused.job import JOB, Job
from lsq_xp._fused.lanes import WIDTH

# Products run this many vectors past the end of a row or column.
OVERRUN = 4
_NATIVE = np.dtype(np.float64), np.dtype(np.float32)


def readable(array: np.ndarray) -> np.ndarray:
    """The array itself if a kernel can read its dtype, otherwise a copy."""
    return array if array.dtype in _NATIVE else array.astype(np.float64)


def point(job: Job, name: str, array: np.ndarray) -> None:
    """Describe a stack of matrices to the kernel. The caller keeps it alive."""
    problem, row, column = array.strides
    job[name] = array.ctypes.data, problem if len(array) > 1 else 0, row, column, array.itemsize


def aligned(count: int) -> np.ndarray:
    """This many vectors of zeros, at an address that is a multiple of their size."""
    memory = np.zeros((count + 1) * WIDTH)
    skip = -memory.ctypes.data // 8 % WIDTH
    return memory[skip : skip + count * WIDTH].reshape(-1, WIDTH)


class Plan:
    """A job for panels of this shape, without its arrays, and the scratch memory that it needs."""

    def __init__(self, rows: int, columns: int, targets: int, order: int, **fields: Any) -> None:
        # Odd pitches keep the rows of a matrix from falling into the same cache sets.
        self.pitch = pitch = (columns + targets + 1) | 1
        self.gram_pitch = gram_pitch = -(-order // 4) * 4 + 1
        square = (order + OVERRUN) * gram_pitch
        short, per_target = max(pitch, order) + OVERRUN, (targets + 1) * pitch + OVERRUN
        sizes = {
            "panel": (rows + OVERRUN) * pitch, "gram": square, "lower": square, "inverse": square,
            "solution": per_target, "gradient": per_target, "residual": rows + OVERRUN,
            "mean": short, "raw": short, "dual": short, "half": short, "change": short,
            "diagonal": short, "common": square * fields.get("shared", False),
        }  # fmt: skip
        self.size = 0
        self.areas = {}
        for name, size in sizes.items():
            self.areas[name] = slice(self.size, self.size + size)
            fields[name] = self.size
            self.size += size
        fields.update(
            rows=rows, columns=columns, targets=targets, pitch=pitch, gram_pitch=gram_pitch
        )
        self._job = np.zeros(1, JOB)
        for name, value in fields.items():
            self._job[name] = value
        self._weights = slice(columns + targets, rows * pitch, pitch)

    @property
    def bytes(self) -> int:
        return self.size * WIDTH * 8

    def start(self) -> tuple[Job, np.ndarray]:
        """A job and aligned scratch memory for one thread. The panel's weights start as ones."""
        scratch = aligned(self.size)
        scratch[self._weights] = 1
        return np.frombuffer(bytearray(self._job.data), JOB)[0], scratch
