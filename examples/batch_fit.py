"""Calibrate 200,000 sensors at once, each from its own few readings, some of them lost."""

import numpy as np

import lsq_xp as lsq

rng = np.random.default_rng(0)
sensors, readings = 200_000, 24

# A sensor's output drifts with time, given as Unix timestamps, and follows the temperature.
seconds = 1.7e9 + rng.uniform(0, 86_400, (sensors, readings))
celsius = rng.normal(20, 5, (sensors, readings))
drift, gain = rng.normal(0, 1e-5, (sensors, 1)), rng.normal(2, 0.1, (sensors, 1))
output = drift * (seconds - 1.7e9) + gain * celsius + rng.normal(0, 0.05, (sensors, readings))
output[rng.random(output.shape) < 0.1] = np.nan

X = np.stack([seconds, celsius], axis=-1)
fit = lsq.lstsq(X, output, intercept=True, nan_policy="omit", stats=True)

errors = np.abs(fit.coef - np.hstack([drift, gain])) / fit.stats.stderr
print(f"{fit.ok.sum():,} of {sensors:,} fits are OK")
print(
    f"sensor 0: gain {fit.coef[0, 1]:.3f} +- {fit.stats.stderr[0, 1]:.3f}, truly {gain[0, 0]:.3f}"
)
print(f"{(errors < 2).mean():.0%} of all coefficients are within two standard errors of the truth")
