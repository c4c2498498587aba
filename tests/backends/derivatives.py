"""Problems on which each library's derivatives are checked against finite differences."""

import warnings

import numpy as np

import lsq_xp as lsq
from tests import oracle

SHAPES = {"tall": (7, 3), "wide": (4, 6)}
KINDS = ["plain", "options", "deficient", "deficient options", "shared", "complex"]


def case(side, kind):
    """Parameters, and a function of them that returns every differentiable result."""
    rng, (rows, columns) = np.random.default_rng(0), SHAPES[side]
    deficient, options = "deficient" in kind, kind not in ("plain", "deficient")
    inner = 2 if deficient else min(rows, columns)
    # As a product, a deficient design keeps its rank under any perturbation.
    left = oracle.gaussian(rng, (1 if kind == "shared" else 2, rows, inner), kind == "complex")
    parameters = [left, oracle.gaussian(rng, (inner, columns), kind == "complex")]
    parameters.append(oracle.gaussian(rng, (2, rows, 2), kind == "complex"))
    gaps = np.zeros((2, rows, 2))
    if options:
        parameters.append(rng.uniform(0.5, 2, (2, rows)))
        gaps[0, 1, 0] = np.nan if side == "tall" or not deficient else 0
        if not deficient:
            parameters.append(rng.uniform(0.5, 2, 2))

    def results(convert, left, right, y, weights=None, alpha=0.0):
        with warnings.catch_warnings(action="ignore", category=lsq.FitWarning):
            fit = lsq.lstsq(
                left @ right, y + convert(gaps), weights=weights, alpha=alpha, intercept=options,
                nan_policy="omit" if options else "propagate", stats=True,
            )  # fmt: skip
        stats, found = fit.stats, [fit.coef, fit.intercept]
        if side == "tall" or kind != "plain":
            found += [stats.rss, stats.sigma, stats.r2, stats.dof]
            if not deficient:
                found += [stats.stderr, stats.cov] + [stats.intercept_stderr] * options
        return found

    return parameters, results
