"""QR of a long matrix as a tree of short ones, so that its error does not grow with the length."""

from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array

# Rows in a leaf of the tree. The rank cut-off must stand above the rounding error of one leaf.
LEAF = 512


def long_qr(backend: Backend, a: Array, *, basis: bool = True) -> tuple[Array | None, Array]:
    """The reduced Q and R of `a`. Without `basis`, Q is not formed and R has the same bits."""
    xp = backend.xp
    *batch, rows, order = a.shape
    leaves = rows // max(LEAF // 2, 16 * order)
    if leaves < 2:
        return backend.qr(a) if basis else (None, backend.triangle(a))
    leaf = rows // leaves
    whole = leaves * leaf
    stack = xp.reshape(a[..., :whole, :], (*batch, leaves, leaf, order))
    q, r = backend.qr(stack) if basis else (None, backend.triangle(stack))
    short = xp.concat([xp.reshape(r, (*batch, leaves * order, order)), a[..., whole:, :]], axis=-2)
    top, r = long_qr(backend, short, basis=basis)
    if top is None:
        return None, r
    mixing = xp.reshape(top[..., : leaves * order, :], (*batch, leaves, order, order))
    q = xp.reshape(backend.multiply(q, mixing), (*batch, whole, order))
    return xp.concat([q, top[..., leaves * order :, :]], axis=-2), r
