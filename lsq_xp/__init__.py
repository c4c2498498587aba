"""Batched least squares on NumPy, JAX, PyTorch and CuPy arrays: Gram speed with QR accuracy."""

from lsq_xp._calibration import calibrate
from lsq_xp._cost.profile import Profile
from lsq_xp._curves.basis import BasisFit, basis_fit
from lsq_xp._curves.fourier import FourierFit, fourier_fit
from lsq_xp._curves.polynomial import PolynomialFit, polynomial_fit
from lsq_xp._cv.ridge import RidgeCVFit, ridge_cv
from lsq_xp._kernels.result import KernelFit
from lsq_xp._kernels.ridge import kernel_ridge
from lsq_xp._linear import lstsq, pinv
from lsq_xp._nonlinear.fit import CurveFit, curve_fit
from lsq_xp._nonlinear.laws import LawFit, exponential_fit, power_fit
from lsq_xp._plan import plan
from lsq_xp._planning import Plan
from lsq_xp._results import LinearFit, Stats
from lsq_xp._status import FitWarning, Status
from lsq_xp._summary import Summary, summarize

__all__ = [
    "BasisFit",
    "CurveFit",
    "FitWarning",
    "FourierFit",
    "KernelFit",
    "LawFit",
    "LinearFit",
    "Plan",
    "PolynomialFit",
    "Profile",
    "RidgeCVFit",
    "Stats",
    "Status",
    "Summary",
    "basis_fit",
    "calibrate",
    "curve_fit",
    "exponential_fit",
    "fourier_fit",
    "kernel_ridge",
    "lstsq",
    "pinv",
    "plan",
    "polynomial_fit",
    "power_fit",
    "ridge_cv",
    "summarize",
]
