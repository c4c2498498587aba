"""QR of a long matrix as a tree of short ones, so that its error does not grow with the length."""

from functools import partial

from lsq_xp._backends.base import Backend
from lsq_xp._problem import Array
from lsq_xp._solver.arrays import join, norm, padded

# The most rows in a leaf of the tree, which has over half as many. The rank cut-off must stand
# above the rounding error of one leaf.
LEAF = 512
# A leaf may also be this many times as long as it is broad, so that the levels above cost little.
ASPECT = 12


def _leaf_qr(backend: Backend, a: Array, *, basis: bool) -> tuple[Array, Array]:
    return backend.qr(a) if basis else (None, backend.triangle(a))


def long_qr(
    backend: Backend, a: Array, *, basis: bool = True, split: bool = True
) -> tuple[Array, Array]:
    """The reduced Q and R of `a`. Without `basis`, Q is `None` and R has the same bits."""
    xp = backend.xp
    *batch, rows, order = a.shape
    longest, reduce = max(LEAF, ASPECT * order), partial(_leaf_qr, backend, basis=basis)
    leaves = 2 * -(-rows // (2 * longest)) if rows > longest else 1  # even, to keep threads level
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


def reduce_rows(backend: Backend, a: Array, b: Array, *, rest: bool = False) -> tuple[Array, Array]:
    """R and `Q.mH @ b`. A target that is not finite spoils only its own column.

    With `rest`, both have a row for each column of `a`, and a last for the norm that is left of b.
    """
    xp, order = backend.xp, a.shape[-1]
    if b.shape[-1] > order:
        q, r = long_qr(backend, a)
        along = backend.inner(q, b)
        left = b - backend.multiply(q, along) if rest else None
    else:
        finite = xp.all(xp.isfinite(b), axis=-2, keepdims=True)
        both = join(backend, [a, b if backend.certainly(finite) else xp.where(finite, b, 0.0)], -1)
        both = long_qr(backend, both, basis=False)[1]
        both = padded(backend, both, both.shape[-1]) if rest else both
        kept, right = min(order, both.shape[-2]), xp.where(finite, both[..., order:], xp.nan)
        r, along = both[..., :kept, :order], right[..., :kept, :]
        left = right[..., kept:, :] if rest else None
    if left is None:
        return r, along
    along = join(backend, [padded(backend, along, order), norm(backend, left)], -2)
    return padded(backend, r, order + 1), along


def merge_rows(
    backend: Backend, *parts: tuple[Array, Array], rest: bool = False
) -> tuple[Array, Array]:
    """`reduce_rows` of several such reductions, one below the other."""
    a, b = (join(backend, list(own), -2) for own in zip(*parts, strict=True))
    return reduce_rows(backend, a, b, rest=rest)
