"""Fit a peak to every pixel of an image stack, and draw the parameter maps. It needs matplotlib."""

import sys

import numpy as np
from matplotlib.figure import Figure

import lsq_xp as lsq


def peak(x, height, centre, width):
    return height * np.exp(-0.5 * ((x - centre) / width) ** 2)


def main(path="image_stack.png"):
    rows, columns = np.mgrid[-1:1:96j, -1:1:96j]
    truth = 2 + np.cos(4 * np.hypot(rows, columns)), 550 + 15 * columns, 20 + 5 * rows * columns
    wavelength = np.linspace(480, 620, 40)
    stack = peak(wavelength[:, None, None], *truth)
    stack += 0.05 * np.random.default_rng(0).normal(size=stack.shape)

    fit = lsq.curve_fit(peak, wavelength, stack, [2, 550, 20], axis=0, progress=True)

    figure = Figure((9, 2.6), layout="constrained")
    names = "height", "centre", "width"
    for axes, name, image in zip(figure.subplots(1, 3), names, fit.params.T, strict=True):
        figure.colorbar(axes.imshow(image.T))
        axes.set(title=name, xticks=[], yticks=[])
    figure.savefig(path, dpi=80)
    return fit, np.stack(truth, axis=-1)


if __name__ == "__main__":
    main(*sys.argv[1:])
