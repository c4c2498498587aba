"""Batched least squares on NumPy, JAX, PyTorch and CuPy arrays: Gram speed with QR accuracy."""

from lsq_xp._calibration import calibrate
from lsq_xp._cost.profile import Profile
from lsq_xp._linear import lstsq, pinv
from lsq_xp._plan import plan
from lsq_xp._planning import Plan
from lsq_xp._results import LinearFit, Stats
from lsq_xp._status import FitWarning, Status

__all__ = [
    "FitWarning",
    "LinearFit",
    "Plan",
    "Profile",
    "Stats",
    "Status",
    "calibrate",
    "lstsq",
    "pinv",
    "plan",
]
