"""QR of a long matrix as a tree of short ones, so that its error does not grow with the length."""

from functools import partial

from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array

# Rows in a leaf of the tree. The rank cut-off must stand above the rounding error of one leaf.
LEAF = 512


def long_qr(
    backend: Backend, a: Array, *, basis: bool = True, split: bool = True
) -> tuple[Array | None, Array]:
    """The reduced Q and R of `a`. Without `basis`, Q is not formed and R has the same bits."""
    xp = backend.xp
    *batch, rows, order = a.shape
    leaves, shards = rows // max(LEAF // 2, 16 * order), backend.shards(rows)
    if (
        shards > 1 and split and rows >= 2 * shards * order
    ):  # each device first reduces its own rows
        leaves, reduce = shards, partial(long_qr, backend, basis=basis, split=False)
    else:
        reduce = backend.qr if basis else lambda stack: (None, backend.triangle(stack))
    if leaves < 2:
        return reduce(a)
    leaf = rows // leaves
    whole = leaves * leaf
    stack = xp.reshape(a[..., :whole, :], (*batch, leaves, leaf, order))
    q, r = reduce(stack)
    short = xp.concat([xp.reshape(r, (*batch, leaves * order, order)), a[..., whole:, :]], axis=-2)
    top, r = long_qr(backend, short, basis=basis, split=False)
    if top is None:
        return None, r
    mixing = xp.reshape(top[..., : leaves * order, :], (*batch, leaves, order, order))
    q = xp.reshape(backend.multiply(q, mixing), (*batch, whole, order))
    return xp.concat([q, top[..., leaves * order :, :]], axis=-2), r
