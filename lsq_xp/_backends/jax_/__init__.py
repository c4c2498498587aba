"""JAX: pure XLA, with no host callback. Even an eager call is compiled, once for each shape."""

from lsq_xp._backends.base import Backend
from lsq_xp._backends.jax_.transforms import JAX
from lsq_xp._problem import Array


def backend_for(arrays: dict[str, Array]) -> Backend:
    return JAX
