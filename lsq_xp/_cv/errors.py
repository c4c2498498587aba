"""The cross-validated error of every alpha: by the shortcuts where they hold, else by refits."""

from functools import partial

import numpy as np

from lsq_xp._backends.base import Backend
from lsq_xp._cv import shortcuts
from lsq_xp._cv.folds import Folds, Group
from lsq_xp._cv.held import Held
from lsq_xp._cv.spectrum import Factors, factors, of_group, spectrum
from lsq_xp._problem import Array, Options, Problem, tree_map
from lsq_xp._solver import ladder
from lsq_xp._solver.arrays import nonzero
from lsq_xp._solver.derivative import harmless


def mean_errors(
    held: Held, folds: Folds, groups: tuple[Group, ...] | None, alphas: Array, *,
    smooth: bool = False,
) -> Array:  # fmt: skip
    """Weighted means, (P, A, 1, K), for alphas of (1, A, 1, 1). Only if `smooth` can they be
    differentiated. Without `groups`, each alpha has a factor of its own."""
    backend, xp, design = held.backend, held.backend.xp, held.design
    shortcut = partial(shortcuts.errors, held, folds, smooth)
    if groups is None:
        found = factors(held, alphas)
        sums, flagged = backend.in_blocks(
            lambda *own: shortcut(spectrum(held, Factors(*own))), found, -3, 1
        )
    else:
        references = np.reshape([group.reference for group in groups], (1, -1, 1, 1))
        found = factors(held, backend.to_device(references, design.real_dtype))
        order = backend.indices(np.argsort([i for group in groups for i in group.members]))
        parts: list[tuple[Array, Array]] = []
        for index, group in enumerate(groups):
            factor, *flags = (array[:, index : index + 1, ...] for array in found)
            factor = backend.after(parts[-1][0] if parts else None, factor)
            parts.append(shortcut(of_group(held, group, alphas, Factors(factor, *flags))))
        sums, flagged = tree_map(
            lambda *own: xp.take(xp.concat(own, axis=1), order, axis=1), *parts
        )
    failed = xp.any(found.failed, axis=1, keepdims=True) | (design.count < 2)
    sums = _with_refits(held, folds, alphas, sums, flagged & ~failed, smooth)
    total = nonzero(backend, backend.cast(design.weight_root, sums.dtype))
    return xp.where(failed, xp.nan, sums / total / total)


def smooth_errors(
    backend: Backend, options: Options, folds: Folds, problem: Problem, alphas: Array
) -> Array:
    """The same, with no eigenvectors, whose derivatives fail where eigenvalues repeat."""
    held = Held(backend, options, harmless(backend, options, problem), options.bits)
    return mean_errors(held, folds, None, alphas, smooth=True)


def _with_refits(
    held: Held, folds: Folds, alphas: Array, sums: Array, flagged: Array, smooth: bool
) -> Array:
    backend, xp, design = held.backend, held.backend.xp, held.design
    if backend.concrete(flagged) and not xp.any(flagged):
        return sums
    waiting = backend.cast(xp.any(flagged, axis=1, keepdims=True), xp.int32)
    queue, labels = xp.argsort(-waiting, axis=-2), backend.indices(folds.labels[:, None])
    X, options = held.problem.X, held.options._replace(stats=False)
    weights = xp.ones_like(design.roots) if design.weights is None else design.weights

    def refit(turn: Array) -> Array:
        fold = queue[:, :, turn, :][..., None]
        out = backend.cast(labels, fold.dtype) == fold

        def of_targets(y: Array) -> Array:
            problem = Problem(X, y, xp.where(out, 0.0, weights), alphas)
            coef, intercept = ladder.solve(backend, options, problem)[:2]
            missed = design.present(y) - intercept - backend.matmul(design.present(X), coef)
            return backend.squares(xp.where(out, missed * design.roots, 0.0))

        size = shortcuts.target_block(held) // alphas.shape[1]
        found = backend.cast(backend.in_blocks(of_targets, (held.problem.y,), -1, size), sums.dtype)
        own = backend.cast(backend.arange(folds.count), fold.dtype)[:, None] == fold
        return xp.where(xp.any(flagged & own, axis=-2, keepdims=True), found, 0.0)

    return backend.add_terms(refit, sums, xp.sum(waiting, axis=-2), folds.count, smooth=smooth)
