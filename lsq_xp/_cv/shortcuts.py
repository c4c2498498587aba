"""The squared errors of held-out rows, without refitting.

With H the hat matrix and r the residual, a fold's errors solve `(I - H)[fold, fold] @ e = r[fold]`.
A wide problem has the inverse of its dual Gram matrix in place of `I - H`, which cancels nothing.
A fold whose block is too near singular is left out, and flagged for a refit.
"""

import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from lsq_xp._cv.folds import Folds
from lsq_xp._cv.held import Held
from lsq_xp._cv.spectrum import Spectrum
from lsq_xp._problem import Array
from lsq_xp._solver.definite import checked_factor

# Alphas are taken together until they make a product of about this many columns.
BROAD = 64
# Residuals that are squared and summed while they are still in the cache.
CACHED = 2**18

# From some targets, and what must come first, to their errors, (P, A, 1, K), and the flags,
# (P, A, folds, 1).
Score = Callable[[Array, Array | None], tuple[Array, Array]]


def target_block(held: Held) -> int:
    """Targets that are worked on at once: enough to repay what each block factors again."""
    design = held.design
    return max(held.backend.block() // (design.batch[0] * design.rows), 2 * design.order)


def errors(held: Held, folds: Folds, smooth: bool, spectrum: Spectrum) -> tuple[Array, Array]:
    backend, xp, y, size = held.backend, held.backend.xp, held.problem.y, target_block(held)
    scores = [_leave_one_out(held, spectrum)] if folds.packed is None else [
        _leave_folds_out(held, spectrum, smooth, *stack) for stack in folds.stacks()
    ]  # fmt: skip

    def of_targets(y: Array, earlier: Array | None = None) -> tuple[Array, Array]:
        b = backend.cast(held.targets(y), held.options.dtype)
        total, flags = None, []
        for score in scores:
            sums, flagged = score(b, earlier if total is None else total)
            total = sums if total is None else total + sums
            flags.append(flagged)
        return total, xp.concat(flags, axis=-2)

    if y.shape[-1] <= size:
        return of_targets(y)
    first, flagged = of_targets(y[..., :size])
    rest = backend.in_blocks(lambda y: of_targets(y, first)[0], (y[..., size:],), -1, size)
    return xp.concat([first, rest], axis=-1), flagged


def _leave_one_out(held: Held, spectrum: Spectrum) -> Score:
    backend, xp, design = held.backend, held.backend.xp, held.design
    basis, gains, floor = spectrum
    pivots = backend.matmul(backend.square(basis), gains)
    if design.tall:
        pivots = 1 - pivots
    counted = pivots > floor if design.tall else (pivots > 0) & (floor < 1)
    usable = design.roots > 0
    flagged, counted = usable & ~counted, usable & counted
    importance = xp.where(counted, 1 / xp.where(counted, pivots, 1.0) ** 2, 0.0)

    def score(b: Array, earlier: Array | None) -> tuple[Array, Array]:
        along = backend.inner(basis, b)

        def of_rows(basis: Array, b: Array, importance: Array) -> Array:
            def of_alphas(gains: Array, importance: Array) -> Array:
                residual = backend.matmul(basis, gains * along)
                if design.tall:
                    residual -= b
                return backend.inner(importance, backend.square(residual))

            return backend.in_blocks(of_alphas, (gains, importance), -3, BROAD // b.shape[-1])

        breadth = b.shape[0] * max(b.shape[-1], min(BROAD, gains.shape[1] * b.shape[-1]))
        rows = max(CACHED // breadth, 4 * design.order) if backend.looks else design.rows
        return backend.reduce_blocks(of_rows, operator.add, (basis, b, importance), rows), flagged

    return score


def _leave_folds_out(
    held: Held, spectrum: Spectrum, smooth: bool, rows: np.ndarray, real: np.ndarray
) -> Score:
    """The folds of one stack run along Q."""
    backend, xp, tall, basis = held.backend, held.backend.xp, held.design.tall, spectrum.basis

    def by_fold(array: Array) -> Array:
        taken = xp.take(array, backend.indices(rows.ravel()), axis=-2)
        taken = xp.reshape(taken, (array.shape[0], *rows.shape, array.shape[-1]))
        return taken if real.all() else xp.where(backend.indices(real[..., None]), taken, 0.0)

    own = by_fold(basis)
    # A long fold is taken out of the Gram matrix instead, which in this basis is diagonal.
    taken = backend.gram(own) if tall and rows.shape[1] > basis.shape[-1] else None
    identity = backend.eye(rows.shape[1] if taken is None else basis.shape[-1], basis.dtype)

    def of_alpha(b: Array, along: Array, gains: Array, floor: Array) -> tuple[Array, Array]:
        roots = xp.sqrt(gains)
        if taken is not None:
            block, right = identity - taken * (roots * roots.mT), roots * along
        else:
            block, right = backend.gram(own * roots.mT, -1), backend.multiply(own, gains * along)
            if tall:
                block, right = identity - block, b - right
            else:
                block = xp.where((backend.diagonal(block) == 0) & (identity != 0), 1.0, block)
        factor, fine = checked_factor(backend, block, smooth=smooth)
        inflation = backend.row_squares(factor) * (1.0 if tall else backend.diagonal(block))
        fine = fine & (xp.max(inflation, axis=-2, keepdims=True) * floor < 1)
        solved = backend.multiply(factor, backend.inner(factor, right))
        missed = solved if taken is None else b - backend.multiply(own, roots * solved)
        sums = xp.sum(xp.where(fine, backend.squares(missed), 0.0), axis=1, keepdims=True)
        return sums, xp.permute_dims(~fine, (0, 2, 1, 3))

    def score(b: Array, earlier: Array | None) -> tuple[Array, Array]:
        along, b = backend.inner(basis, b), by_fold(b)
        if taken is not None:
            along = along - backend.inner(own, b)
        settings = backend.after(earlier, spectrum.gains), spectrum.floor
        return backend.in_blocks(partial(of_alpha, b, along), settings, -3, 1)

    return score
