"""Arrays whose types carry their sharding over an explicit mesh.

There each reshape, gather and product must state the sharding of its result. The solver is written
so that the compiler can work that out, so it runs with the mesh's axes made automatic.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from lsq_xp._problem import Array, leaves

# For each array, how many of its last axes are not batch axes.
Core = tuple[int, ...]


def automatic(function: Callable[..., Any], core: Core, *arrays: Array | None) -> Any:
    """Call `function`. Its results are sharded along their batch axes as the arrays are."""
    types = [(jax.typeof(a), n) for own, n in zip(arrays, core, strict=True) for a in leaves(own)]
    mesh = next((t.sharding.mesh for t, _ in types if t.sharding.mesh.explicit_axes), None)
    if mesh is None:
        return function(*arrays)

    batch: list[Any] = [None] * max(t.ndim - own for t, own in types)
    for kind, own in types:
        for axis, name in enumerate(reversed(tuple(kind.sharding.spec)[: kind.ndim - own]), 1):
            if name is not None and name not in batch:
                batch[-axis] = batch[-axis] or name
    sharding = NamedSharding(mesh, PartitionSpec(*batch))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=sharding)(
            *arrays
        )
