"""Draw the fits shown in the docs: `python examples/plots.py folder`. It needs matplotlib."""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import lsq_xp as lsq


def curves(figure, rng):
    years = 2000 + np.sort(rng.uniform(0, 6, 150))
    trend, season = 0.2 * (years - 2003) ** 2, np.sin(2 * np.pi * years) ** 3
    dense = np.linspace(2000, 2006, 600)
    fits = {
        "polynomial_fit(x, y, 2)": (trend, lambda y: lsq.polynomial_fit(years, y, 2)),
        "fourier_fit(x, y, 3, period=1)": (
            season,
            lambda y: lsq.fourier_fit(years, y, 3, period=1),
        ),
    }
    for axes, (title, (truth, fit)) in zip(figure.subplots(1, 2), fits.items(), strict=True):
        y = truth + 0.15 * rng.normal(size=150)
        axes.plot(years, y, ".", dense, fit(y).predict(dense))
        axes.set(title=title, xlabel="year")


def ridge_cv(figure, rng):
    X, alphas = rng.normal(size=(80, 200)), np.logspace(-1, 5, 30)
    y = X @ rng.normal(size=(200, 3)) * [0.03, 0.1, 0.2] + rng.normal(size=(80, 3))
    fit, axes = lsq.ridge_cv(X, y, alphas, alpha_per_target=True), figure.subplots()
    axes.semilogx(alphas, fit.cv_error)
    axes.plot(fit.alpha, fit.cv_error.min(axis=0), "ko")
    axes.set(
        title="three targets, and the alpha chosen for each", xlabel="alpha", ylabel="cv_error"
    )


def kernel_ridge(figure, rng):
    X, dense = rng.uniform(-8, 8, (400, 1)), np.linspace(-12, 12, 300)[:, None]
    y, axes = 5 + np.sinc(X[:, 0] / 2) + 0.1 * rng.normal(size=400), figure.subplots()
    axes.plot(X, y, ".", color="silver")
    for centers in None, 20:
        fit = lsq.kernel_ridge(X, y, gamma=0.3, centers=centers)
        axes.plot(dense, fit.predict(dense), label=f"centers={centers}")
    axes.legend()


def draw(folder):
    for plot in curves, ridge_cv, kernel_ridge:
        figure = Figure((8, 2.8), layout="constrained")
        plot(figure, np.random.default_rng(0))
        figure.savefig(Path(folder, f"{plot.__name__}.png"), dpi=80)


if __name__ == "__main__":
    draw(*sys.argv[1:] or ["."])
