"""Batched least squares on NumPy, JAX, PyTorch and CuPy arrays: Gram speed with QR accuracy."""

from lsq_xp._linear import lstsq, pinv
from lsq_xp._results import LinearFit, Stats
from lsq_xp._status import FitWarning, Status

__all__ = ["FitWarning", "LinearFit", "Stats", "Status", "lstsq", "pinv"]
