"""The hat matrices of many alphas, from the factor that the ladder made at one of them.

With `F @ F.mH` the inverse at the reference, and `F.mH @ F = V @ diag(m) @ V.mH`, the inverse at
`reference + d` is `W @ diag(1 / (1 + d * m)) @ W.mH` for `W = F @ V`. Unlike the eigenvectors of
the Gram matrix itself, that is accurate whatever the units of the columns.
"""

from typing import NamedTuple

from lsq_xp._cv.folds import Group
from lsq_xp._cv.held import Held
from lsq_xp._problem import Array
from lsq_xp._solver.arrays import join, nonzero
from lsq_xp._solver.limits import RANK_CUTOFF, epsilon, rank_cutoff
from lsq_xp._status import INVALID_DATA, OK

# A leverage this close to one, or further, never calls for a refit. Few rows can be closer.
HIGH_LEVERAGE = 1e-2


class Spectrum(NamedTuple):
    """`basis @ diag(gains) @ basis.mH` is the hat matrix of a tall problem. For a wide one it is a
    multiple of the inverse of the dual Gram matrix."""

    basis: Array  # (P, 1, N, n)
    gains: Array  # (P, A, n, 1)
    # The least pivot, of a held-out block of unit scale, whose digits can be believed.
    floor: Array  # (P, A, 1, 1)


class Factors(NamedTuple):
    factor: Array  # (P, references, n, n)
    sound: Array  # (P, references, 1, 1) whether the shortcut holds at all
    failed: Array  # (P, references, 1, 1) by bad data


def factors(held: Held, references: Array) -> Factors:
    backend, xp, design, options = held.backend, held.backend.xp, held.design, held.options
    rcond = rank_cutoff(options.bits, options.rcond)
    exact = options._replace(
        dtype=design.dtype, bits=design.bits, rcond=rcond, factor=True, stats=True
    )
    zeros = backend.full((1, 1, design.rows, 1), 0.0, design.dtype)
    solution = held.solve(exact, zeros, backend.cast(references, design.real_dtype))
    failed = solution.status >= INVALID_DATA
    sound = xp.all(xp.isfinite(solution.factor), axis=(-2, -1), keepdims=True) & ~failed
    factor = solution.factor
    if not design.tall:  # the dual shortcut needs independent rows
        sound = (
            sound
            & (solution.status == OK)
            & ((references == 0) | (solution.rank == design.columns))
        )
        factor = design.present(factor)
    return Factors(xp.where(sound, factor, 0.0), sound, failed)


def spectrum(held: Held, own: Factors, offsets: Array | None = None) -> Spectrum:
    """For the alphas at these `offsets` from the reference, or for the reference alone."""
    backend, xp, design, factor = held.backend, held.backend.xp, held.design, own.factor
    gains = backend.full((1, 1, design.order, 1), 1.0, design.real_dtype)
    reach: Array = 0.0  # how much the eigenvalues' own rounding is magnified
    if offsets is not None:
        peak = nonzero(backend, xp.max(xp.abs(factor), axis=(-2, -1), keepdims=True))
        values, vectors = backend.eigh(backend.gram(factor / peak))
        values = xp.where(values > 0, values, 0.0)[..., None]
        reach = xp.abs(offsets) * peak * peak * xp.max(values, axis=-2, keepdims=True)
        factor, gains = backend.multiply(factor, vectors), 1 / (1 + offsets * peak * peak * values)

    if not design.tall:
        basis = factor / nonzero(backend, xp.max(xp.abs(factor), axis=(-2, -1), keepdims=True))
        inflation: Array = design.order
    else:
        sizes = xp.sqrt(
            backend.row_squares(held.a.mT)
            if backend.differentiates((held.a,))
            else backend.diagonal(held.gram)
        )
        inflation = backend.total(backend.row_squares(backend.constant(factor * sizes)))
        basis = backend.multiply(held.a, factor)
        if (
            held.options.intercept
        ):  # its column, which also takes out what rounding left of the means
            unit = backend.cast(design.roots / nonzero(backend, design.weight_root), design.dtype)
            level = backend.inner(unit, basis)
            shows = xp.any(
                xp.abs(level) > RANK_CUTOFF * epsilon(design.bits) * inflation,
                axis=-1,
                keepdims=True,
            )
            basis = join(
                backend, [unit, backend.when(shows, lambda: basis - unit * level, basis)], -1
            )
            gains = xp.concat([xp.ones_like(gains[..., :1, :]), gains], axis=-2)

    bits = held.options.bits
    noise = epsilon(design.bits) * (inflation + reach) * xp.max(gains, axis=-2, keepdims=True)
    floor = (noise + RANK_CUTOFF * epsilon(bits)) / epsilon(bits) ** (1 / 3)
    floor = xp.where(own.sound, xp.where(floor < HIGH_LEVERAGE, floor, HIGH_LEVERAGE), xp.inf)
    gains = backend.cast(gains, backend.floating(bits))
    gains = xp.broadcast_to(gains, (*floor.shape[:2], *gains.shape[2:]))
    return Spectrum(backend.cast(basis, held.options.dtype), gains, floor)


def of_group(held: Held, group: Group, alphas: Array, own: Factors) -> Spectrum:
    if len(group.members) == 1:
        return spectrum(held, own)
    members = held.backend.xp.concat([alphas[:, i : i + 1, ...] for i in group.members], axis=1)
    return spectrum(held, own, held.backend.cast(members, held.design.real_dtype) - group.reference)
