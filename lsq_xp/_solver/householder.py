"""QR of a long matrix as a tree of short ones, so that its error does not grow with the length."""

from functools import partial

from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array

# The fewest rows in a leaf of the tree, which has under twice as many. The rank cut-off must stand
# above the rounding error of one leaf.
LEAF = 256
# A leaf is also this many times as long as it is broad, so that the levels above it cost little.
ASPECT = 16


def _leaf_qr(backend: Backend, a: Array, *, basis: bool) -> tuple[Array, Array]:
    return backend.qr(a) if basis else (None, backend.triangle(a))


def long_qr(
    backend: Backend, a: Array, *, basis: bool = True, split: bool = True
) -> tuple[Array, Array]:
    """The reduced Q and R of `a`. Without `basis`, Q is `None` and R has the same bits."""
    xp = backend.xp
    *batch, rows, order = a.shape
    leaves, reduce = rows // max(LEAF, ASPECT * order), partial(_leaf_qr, backend, basis=basis)
    shards = backend.shards(rows)
    if split and shards > 1 and rows >= 2 * shards * order:  # each device reduces its own rows
        leaves, reduce = shards, partial(long_qr, backend, basis=basis, split=False)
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
