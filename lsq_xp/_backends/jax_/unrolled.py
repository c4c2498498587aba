"""Linear algebra on stacks of tiny matrices, spelled out entry by entry so that XLA fuses it.

At these sizes its batched products and LAPACK calls are mostly overhead, and each temporary costs
more than the arithmetic. These forms cannot be transposed, so they serve the solver itself, which
is never differentiated.
"""

import itertools
import operator
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import lax

from lsq_xp._backends.algebra import PRODUCT, RUN
from lsq_xp._backends.jax_.primitives import LARGEST_CHOLESKY, JaxPrimitives
from lsq_xp._problem import Array

Entries = list[list[Any]]  # each is an array over the batch, or None for a zero

# A shorter stack does not repay the longer compilation.
FEWEST = 64
# Limits on the terms of a spelled-out sum, and on the sums that share one pass. Past them XLA runs
# out of registers.
MOST_TERMS = 16
MOST_SUMS = 36
TILE = 6
# At this order, or this many multiplications a problem, a plain product catches up with the tiles.
LARGEST_GRAM, LARGEST_GRAM_WORK = 16, 2**15


def _add(terms: Any) -> Array:
    return reduce(operator.add, terms)


def _sums(terms: list[Array]) -> list[Array]:
    """Sum each array over its last axis, all in one pass."""
    terms = jnp.broadcast_arrays(*terms)
    zeros = tuple(jnp.zeros((), term.dtype) for term in terms)
    return list(
        lax.reduce(
            tuple(terms), zeros, lambda a, b: tuple(map(operator.add, a, b)), (terms[0].ndim - 1,)
        )
    )


def _together(values: list[Array]) -> list[Array]:
    """The same values, from one loop that shares their common terms.

    On a CPU only a reduction has several outputs. Anything else is recomputed for each of them.
    """
    first = jnp.arange(2) == 0
    return _sums([jnp.where(first, value[..., None], 0) for value in values])


def _vectors(a: Array, axis: int) -> list[Array]:
    """The vectors of a matrix that run along `axis`."""
    return [
        lax.index_in_dim(a, i, a.ndim - 3 - axis, keepdims=False) for i in range(a.shape[-3 - axis])
    ]


def _is_stack(*arrays: Array) -> bool:
    return any(a.size >= FEWEST * a.shape[-1] * a.shape[-2] for a in arrays)


class Unrolled(JaxPrimitives):
    """It serves one trace, and remembers the entries of each matrix that it puts together.

    Its own operations then read those, and XLA drops the matrix unless something else needs it.
    """

    def __init__(self, xp: Any, device: Any) -> None:
        super().__init__(xp, device)
        self._made: dict[int, tuple[Array, Entries]] = {}

    def _matrix(self, entries: Entries) -> Array:
        zero = jnp.zeros_like(entries[0][0])
        flat = jnp.broadcast_arrays(*(zero if e is None else e for row in entries for e in row))
        matrix = jnp.stack(flat, -1).reshape(*flat[0].shape, len(entries), -1)
        self._made[id(matrix)] = matrix, entries
        return matrix

    def _entries(self, a: Array, axis: int = -1) -> Entries:
        """A list for each vector that runs along `axis`."""
        if id(a) not in self._made:
            return [[v[..., i] for i in range(a.shape[axis])] for v in _vectors(a, axis)]
        rows = self._made[id(a)][1]
        return rows if axis == -1 else [list(column) for column in zip(*rows, strict=True)]

    def _from_flat(self, flat: list[Array], columns: int) -> Array:
        return self._matrix([flat[i : i + columns] for i in range(0, len(flat), columns)])

    def multiply(self, a: Array, b: Array, axes: tuple[int, int] = PRODUCT) -> Array:
        rows, terms, columns = a.shape[-3 - axes[0]], a.shape[axes[0]], b.shape[-3 - axes[1]]
        if not _is_stack(a, b):
            return super().multiply(a, b, axes)
        if id(a) in self._made and terms <= LARGEST_CHOLESKY and columns == 1:
            (vector,) = self._entries(b, axes[1])
            sums = [
                _add(e * v for e, v in zip(row, vector, strict=True) if e is not None)
                for row in self._entries(a, axes[0])
            ]
            return self._from_flat(_together(sums), 1)
        if rows == terms > LARGEST_CHOLESKY:  # a larger factor is a real matrix already
            return super().multiply(a, b, axes)
        few_sums = rows * columns <= MOST_SUMS
        if terms <= MOST_TERMS and not (few_sums and terms > rows * columns):
            pairs = zip(_vectors(a, -3 - axes[0]), _vectors(b, -3 - axes[1]), strict=True)
            return _add(left[..., None] * right[..., None, :] for left, right in pairs)
        if few_sums:
            products = itertools.product(_vectors(a, axes[0]), _vectors(b, axes[1]))
            return self._from_flat(_sums([left * right for left, right in products]), columns)
        return super().multiply(a, b, axes)

    def moments(self, a: Array, residual: Array) -> tuple[Array, Array, Array]:
        (length, order), targets = a.shape[-2:], residual.shape[-1]
        if not _is_stack(a) or (order + 2) * targets > MOST_SUMS:
            return super().moments(a, residual)
        run = self.run_length(length, RUN) if length >= 2 * RUN else length
        if length % run or (self.shards(length) > 1 and run < length):
            return super().moments(a, residual)
        own = _vectors(residual, -2)
        terms = [column.conj() * r for column in _vectors(a, -2) for r in own]
        terms += [(r.conj() * r).real for r in own] + [abs(r) for r in own]
        if run < length:
            sums = [
                self.add_up(s[..., None, None])[..., 0, 0]
                for s in _sums([t.reshape(*t.shape[:-1], -1, run) for t in terms])
            ]
        else:
            sums = _sums(terms)
        split = order * targets
        parts = sums[:split], sums[split:-targets], sums[-targets:]
        gradient, squares, magnitude = (self._from_flat(part, targets) for part in parts)
        return gradient, squares, magnitude

    def total(self, a: Array, axis: int = -2) -> Array:
        if _is_stack(a) and a.shape[axis] <= LARGEST_CHOLESKY:
            return jnp.expand_dims(_add(_vectors(a, -3 - axis)), axis)
        return super().total(a, axis)

    def diagonal(self, a: Array) -> Array:
        if id(a) not in self._made:
            return super().diagonal(a)
        return self._matrix([[row[i].real] for i, row in enumerate(self._entries(a))])

    def row_squares(self, a: Array) -> Array:
        if id(a) not in self._made:
            return super().row_squares(a)
        return self._matrix(
            [[_add(abs(e) ** 2 for e in row if e is not None)] for row in self._entries(a)]
        )

    def gram(self, a: Array, axis: int = -2) -> Array:
        length, order = a.shape[axis], a.shape[-3 - axis]
        small = (
            order <= LARGEST_GRAM and length * order**2 <= LARGEST_GRAM_WORK and length <= 4 * RUN
        )
        if not (small and _is_stack(a)):
            return super().gram(a, axis)
        tile = order if order * (order + 1) // 2 <= MOST_SUMS else TILE
        tiles: dict[tuple[int, int], list[tuple[int, int]]] = {}
        for i, j in itertools.combinations_with_replacement(range(order), 2):
            tiles.setdefault((i // tile, j // tile), []).append((i, j))
        vectors = _vectors(a if axis == -2 else a.conj(), axis)
        upper: dict[tuple[int, int], Array] = {}
        for pairs in tiles.values():
            upper.update(
                zip(pairs, _sums([vectors[i].conj() * vectors[j] for i, j in pairs]), strict=True)
            )
        return self._matrix(
            [
                [upper[i, j] if i <= j else upper[j, i].conj() for j in range(order)]
                for i in range(order)
            ]
        )

    def inverse_factor(self, gram: Array, diagonal: Array) -> Array:
        order = gram.shape[-1]
        if not (_is_stack(gram, diagonal) and order <= LARGEST_CHOLESKY):
            return super().inverse_factor(gram, diagonal)
        entries, (pivots,) = self._entries(gram), self._entries(diagonal, -2)
        upper: dict[tuple[int, int], Array] = {}  # the Cholesky factor: gram = upper.mH @ upper
        inverse = {}
        for j in range(order):
            reciprocal = lax.rsqrt(
                pivots[j] - sum((upper[k, j].conj() * upper[k, j]).real for k in range(j))
            )
            for i in range(j + 1, order):
                upper[j, i] = (
                    entries[j][i] - sum(upper[k, j].conj() * upper[k, i] for k in range(j))
                ) * reciprocal
            inverse[j, j] = reciprocal.astype(gram.dtype)
            for i in range(j):
                inverse[i, j] = -reciprocal * _add(inverse[i, k] * upper[k, j] for k in range(i, j))
        inverse = dict(zip(inverse, _together(list(inverse.values())), strict=True))
        return self._matrix([[inverse.get((i, j)) for j in range(order)] for i in range(order)])
