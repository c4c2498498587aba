"""PyTorch: factorisations that do not raise, full-precision products, and autograd."""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import array_api_compat.torch as xp
import numpy as np
import torch

from lsq_xp._backends.algebra import PRODUCT
from lsq_xp._backends.base import Backend, Callback, IndexedBackend
from lsq_xp._backends.device import DeviceBackend
from lsq_xp._backends.numpy_ import NUMPY, NumpyBackend
from lsq_xp._layout import solve_mapped
from lsq_xp._problem import Array, Embedded, Options, Problem, Solution, leaves, tree_map
from lsq_xp._solver.derivative import tangents

T = TypeVar("T")


def backend_for(arrays: dict[str, Array]) -> Backend:
    # As in PyTorch itself, a scalar on the CPU may meet tensors on any device.
    placed = {name: a for name, a in arrays.items() if a.ndim or not a.is_cpu} or arrays
    kind = CpuBackend if all(array.is_cpu for array in placed.values()) else GpuBackend
    return kind.on_device_of(xp, placed)


def _transformed(array: Array) -> bool:
    """Whether a function of `torch.func` is tracing this tensor."""
    return (
        isinstance(array, torch.Tensor)
        and torch.func.debug_unwrap(array, recurse=False) is not array
    )


class TorchBackend(IndexedBackend):
    """What does not depend on the device."""

    automatic = True

    def __init__(self, xp: Any, device: Any) -> None:
        super().__init__(xp, device)
        self.autocast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(
            device.type
        )

    def asarray(self, value: Any, dtype: Any) -> Array:
        if isinstance(value, np.ndarray):
            return super().asarray(value, dtype)
        return value.to(self.device, dtype)

    def cast(self, array: Array, dtype: Any) -> Array:
        return array.to(dtype)

    def describe(self, dtype: Any) -> tuple[bool, int | None]:
        inexact = dtype.is_floating_point or dtype.is_complex
        return dtype.is_complex, dtype.to_real().itemsize * 8 if inexact else None

    def is_complex(self, dtype: Any) -> bool:
        return bool(dtype.is_complex)

    def item_bytes(self, dtype: Any) -> int:
        return int(dtype.itemsize)

    def default_bits(self) -> int:
        return int(torch.get_default_dtype().itemsize * 8)

    def widest_bits(self) -> int:
        return 32 if self.device.type == "mps" else 64

    def memory(self) -> int:
        if self.device.type == "cuda":
            return int(torch.cuda.get_device_properties(self.device).total_memory)
        return super().memory()

    def multiply(self, a: Array, b: Array, axes: tuple[int, int] = PRODUCT) -> Array:
        # TF32 and bfloat16 products are a setting of the whole process, and not ours to change.
        # Autocast can be turned off here, but not in a backward pass. float64 ignores both.
        library = torch.backends.cuda if self.device.type == "cuda" else torch.backends.mkldnn
        reduced = library.matmul.fp32_precision in ("tf32", "bf16")
        reduced |= self.autocast and (a.requires_grad or b.requires_grad)
        reduced &= self.widest_bits() == 64
        dtype = torch.promote_types(a.dtype, b.dtype)
        working = torch.promote_types(dtype, torch.float64) if reduced else dtype
        return super().multiply(a.to(working), b.to(working), axes).to(dtype)

    def add_up(self, stack: Array) -> Array:
        return stack.sum(-3)

    def cholesky(self, a: Array) -> Array:
        lower, info = torch.linalg.cholesky_ex(a)
        return torch.where(info[..., None, None] == 0, lower, math.nan)

    def inverse(self, a: Array) -> Array:
        inverse, info = torch.linalg.inv_ex(a)
        return torch.where(info[..., None, None] == 0, inverse, math.nan)

    def invert_upper(self, a: Array) -> Array:
        return torch.linalg.solve_triangular(a, self.eye(a.shape[-1], a.dtype), upper=True)

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(super().context())
            if torch.amp.is_autocast_available(self.device.type):
                stack.enter_context(torch.autocast(self.device.type, enabled=False))
            yield

    def concrete(self, array: Array) -> bool:
        return not (array.is_meta or _transformed(array))

    def constant(self, array: Array) -> Array:
        return array.detach()

    def in_pieces(self, solve: Callable[[Any], T], problem: tuple[Any, ...], size: int) -> T:
        if any(map(_transformed, problem)):  # a mapped piece cannot be written into a plain tensor
            return solve(problem)
        return super().in_pieces(solve, problem, size)

    def repeat(self, body: Callable[[T], T], state: T, again: Callable[[T], Array], most: int) -> T:
        # Under `vmap`, go on while any does. PyTorch promises nothing of an unwrapped tensor, so
        # only this flag is read from one, and a turn too many changes nothing.
        def any_again(state: T) -> Array:
            return torch.func.debug_unwrap(again(state)).any()

        return super().repeat(body, state, any_again, most)

    def slope(self, function: Callable[[Array], Array], point: Array) -> Array:
        return torch.func.jvp(function, (point.contiguous(),), (torch.ones_like(point),))[1]

    def with_derivative(self, value: T, surrogate: Callable[..., T], *arrays: Any) -> T:
        if not self.differentiates(leaves(arrays)):
            return value

        def graft(own: Array, other: Array) -> Array:
            return own + torch.where(other.isfinite(), other - other.detach(), 0)

        return tree_map(graft, value, surrogate(*arrays))

    def differentiates(self, arrays: tuple[Array | None, ...]) -> bool:
        own: list[Array] = [array for array in arrays if isinstance(array, torch.Tensor)]
        if any(_transformed(a) or (a.requires_grad and torch.is_grad_enabled()) for a in own):
            return True
        return any(torch.autograd.forward_ad.unpack_dual(a).tangent is not None for a in own)

    def differentiable(
        self, solve: Callable[..., Solution], options: Options, problem: Problem
    ) -> Solution:
        return Solution(*_Solve.apply(self, solve, options._replace(factor=True), *problem))


class GpuBackend(TorchBackend, DeviceBackend):
    def device_name(self) -> str:
        on_card = self.device.type == "cuda"
        return str(torch.cuda.get_device_name(self.device) if on_card else self.device.type)


class CpuBackend(TorchBackend):
    """The ladder runs on NumPy views of the tensors.

    Even the statuses are read that way, or PyTorch's threads would wake and spin against ours.
    """

    def worker(self) -> Backend:
        return NumpyBackend(torch.get_num_threads())

    def run(
        self, function: Callable[..., T], static: tuple[Any, ...], core: tuple[int, ...],
        *arrays: Any,
    ) -> T:  # fmt: skip
        if self.differentiates(leaves(arrays)) or any(isinstance(s, Callback) for s in static):
            return super().run(function, static, core, *arrays)
        static = tuple(_on_host(own) if isinstance(own, Options) else own for own in static)
        result = self.worker().run(function, static, core, *tree_map(_view, arrays))
        return tree_map(_tensor, result)

    def delegate(
        self, solve: Callable[..., Solution], options: Options, problem: Problem
    ) -> Solution:
        return tree_map(_tensor, solve(self.worker(), _on_host(options), tree_map(_view, problem)))

    def tally(self, status: Array, settled: bool = False) -> dict[int, int]:
        return NUMPY.tally(_view(status))

    def may_hold_nan(self, array: Array) -> bool:
        return not self.concrete(array) or NUMPY.may_hold_nan(_view(array))


def _on_host(options: Options) -> Options:
    return options._replace(dtype=NUMPY.floating(options.bits, options.dtype.is_complex))


def _view(array: Array) -> Array:
    if isinstance(array, Embedded):
        return Embedded(lambda *own: _view(array.embed(*own)), *array.sources, room=array.room)
    return array.numpy(force=True)


def _tensor(array: Any) -> Array:
    return torch.from_numpy(np.require(array, requirements="W"))


class _Solve(torch.autograd.Function):
    """The ladder, run without a tape, with the derivatives of `tangents`."""

    @staticmethod
    def forward(
        backend: Backend, solve: Callable[..., Solution], options: Options, *problem: Array
    ) -> Any:
        return tuple(solve(backend, options, Problem(*problem))[:-1])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Array, ...]) -> None:
        ctx.backend, _, ctx.options, *problem = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*problem, *output)
        ctx.save_for_forward(*problem, *output)

    @staticmethod
    def vmap(_: Any, axes: tuple[int | None, ...], *inputs: Any) -> tuple[Any, Any]:
        backend, solve, options, *arrays = inputs
        mapped = (
            a if a is None else a[None] if axis is None else a.movedim(axis, 0)
            for a, axis in zip(arrays, axes[3:], strict=True)
        )
        solution = solve_mapped(
            xp, partial(backend.differentiable, solve, options), options, Problem(*mapped)
        )[:-1]
        size = len(solution[0])
        return tree_map(lambda a: a.expand(size, *a.shape[1:]), solution), tree_map(
            lambda _: 0, solution
        )

    @staticmethod
    def jvp(ctx: Any, *changes: Array) -> tuple[Array, ...]:
        saved = ctx.saved_tensors
        with ctx.backend.context():
            coef, intercept, factor = tangents(
                ctx.backend,
                ctx.options,
                Problem(*saved[:4]),
                Solution(*saved[4:]),
                Problem(*changes[3:]),
            )
        return coef, intercept, None, None, factor, None

    @staticmethod
    def backward(ctx: Any, *cotangents: Array) -> tuple[Array, ...]:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[3:]
        problem, solution = Problem(*saved[:4]), Solution(*saved[4:])
        given = [cotangents[index] for index in (0, 1, 4)]
        options = ctx.options._replace(factor=given[2] is not None)
        wanted = {
            name: torch.zeros_like(a)
            for (name, a), need in zip(problem._asdict().items(), needed, strict=True)
            if need
        }

        def linear(changes: dict[str, Array]) -> list[Array]:
            change = Problem(*(changes.get(name) for name in Problem._fields))
            results = tangents(ctx.backend, options, problem, solution, change)
            return [
                result
                for result, cotangent in zip(results, given, strict=True)
                if cotangent is not None
            ]

        gradients = {}
        if any(cotangent is not None for cotangent in given):
            with ctx.backend.context():
                (gradients,) = torch.func.vjp(linear, wanted)[1](
                    [c for c in given if c is not None]
                )
        return None, None, None, *(gradients.get(name) for name in Problem._fields)
