"""Making arrays and reading their types, for any Array API library."""

from typing import Any, Self

import numpy as np
from array_api_compat import device as device_of

from lsq_xp._problem import Array


class Arrays:
    """An array library on one device."""

    def __init__(self, xp: Any, device: Any) -> None:
        self.xp = xp
        self.device = device

    @classmethod
    def on_device_of(cls, xp: Any, arrays: dict[str, Array]) -> Self:
        """The backend for these named arrays, which must share a device."""
        devices = {name: device_of(array) for name, array in arrays.items()}
        first, *others = devices.values()
        if any(device != first for device in others):
            listed = ", ".join(f"{name} is on {device}" for name, device in devices.items())
            raise ValueError(f"the arrays must be on one device, but {listed}")
        return cls(xp, first)

    def asarray(self, value: Any, dtype: Any) -> Array:
        """A NumPy array, or one of this library, as an array of this library and `dtype`."""
        if isinstance(value, np.ndarray):
            name = f"{'complex' if self.is_complex(dtype) else 'float'}{self.item_bytes(dtype) * 8}"
            value = self.xp.asarray(np.array(value, name, order="C"), device=self.device)
        return self.cast(value, dtype)

    def indices(self, values: np.ndarray) -> Array:
        """Integers from the host, for `take`."""
        return self.xp.asarray(values, device=self.device)

    def listed(self, array: Array) -> list[Any]:
        """The values of a vector of settings, on the host."""
        if hasattr(array, "tolist"):
            return array.tolist()
        return [float(array[i]) for i in range(array.shape[0])]

    def cast(self, array: Array, dtype: Any) -> Array:
        return array if array.dtype == dtype else self.xp.astype(array, dtype)

    def describe(self, dtype: Any) -> tuple[bool, int | None]:
        """Whether a dtype is complex, and the bits of its real part (`None` if it is exact)."""
        if self.xp.isdtype(dtype, ("bool", "integral")):
            return False, None
        return self.is_complex(dtype), self.xp.finfo(dtype).bits

    def is_complex(self, dtype: Any) -> bool:
        return bool(self.xp.isdtype(dtype, "complex floating"))

    def item_bytes(self, dtype: Any) -> int:
        return int(self.xp.finfo(dtype).bits) // (4 if self.is_complex(dtype) else 8)

    def floating(self, bits: int, is_complex: bool = False) -> Any:
        return getattr(self.xp, f"complex{2 * bits}" if is_complex else f"float{bits}")

    def default_bits(self) -> int:
        """The precision that integers are given."""
        defaults = self.xp.__array_namespace_info__().default_dtypes(device=self.device)
        return int(self.xp.finfo(defaults["real floating"]).bits)

    def widest_bits(self) -> int:
        dtypes = self.xp.__array_namespace_info__().dtypes(device=self.device)
        return 64 if "float64" in dtypes else 32

    def careful_bits(self, bits: int) -> int:
        """The precision in which hard problems of `bits` bits are best worked."""
        return bits

    def remainder(self, a: Array, b: Array) -> Array:
        """`a` less a whole multiple of `b`, of either sign. It is exact if `a` is not negative."""
        return self.xp.remainder(a, b)

    def full(self, shape: tuple[int, ...], value: Any, dtype: Any) -> Array:
        return self.xp.full(shape, value, dtype=dtype, device=self.device)

    def eye(self, order: int, dtype: Any) -> Array:
        return self.xp.eye(order, dtype=dtype, device=self.device)

    def arange(self, count: int) -> Array:
        return self.xp.arange(count, device=self.device)

    def memory(self) -> int:
        """The bytes of memory that the device has."""
        import psutil  # seldom needed

        return int(psutil.virtual_memory().total)

    def shards(self, length: int) -> int:
        """Into how many equal parts an axis may be split among devices."""
        return 1
