"""A SIMD vector type for Numba, so that a kernel can work on several problems at once.

A `Lanes` value holds one float64 from each of `WIDTH` problems. Arithmetic, comparisons and `abs`
act lane by lane. Written this way a kernel is fully vectorised at any matrix size, and one compiled
copy serves them all.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Lanes: TypeAlias = Any
Mask: TypeAlias = Any  # one boolean per lane
Pointer: TypeAlias = Any  # to `Lanes`; it can be indexed and added to

_features = config.CPU_FEATURES
if _features is None:
    _features = binding.get_host_cpu_features().flatten()
WIDTH = 8 if "+avx512f" in _features else 4 if "+avx" in _features else 2

_INDEX = ir.IntType(32)
_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)
_ELEMENTS = {"float64": ir.DoubleType(), "float32": ir.FloatType(), "int32": _INDEX}


class _LanesType(types.Type):
    pass


class _MaskType(types.Type):
    pass


_lanes, _mask = _LanesType("Lanes"), _MaskType("Mask")
_pointer = types.CPointer(_lanes)
register_model(_LanesType)(lambda dmm, kind: models.PrimitiveModel(dmm, kind, _VECTOR))
register_model(_MaskType)(
    lambda dmm, kind: models.PrimitiveModel(dmm, kind, ir.VectorType(ir.IntType(1), WIDTH))
)


def _shuffle(builder: Any, first: Any, second: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INDEX, WIDTH)(picks))


def _broadcast(builder: Any, value: Any) -> Any:
    if value.type != ir.DoubleType():
        return value
    single = builder.insert_element(_VECTOR(ir.Undefined), value, _INDEX(0))
    return _shuffle(builder, single, single, [0] * WIDTH)


def _define(function: Any, result: Any, emit: Callable[..., Any], *operands: Any) -> None:
    """Teach Numba `function` on these operand types. Floats are broadcast to every lane."""

    def unary(a: Any) -> Any:
        return result if (a,) == operands else None

    def binary(a: Any, b: Any) -> Any:
        return result if (a, b) == operands else None

    type_callable(function)(lambda context: unary if len(operands) == 1 else binary)
    lower_builtin(function, *operands)(
        lambda context, builder, signature, values: emit(
            builder, *(_broadcast(builder, value) for value in values)
        )
    )


def _call(name: str) -> Callable[..., Any]:
    def emit(builder: Any, *values: Any) -> Any:
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * len(values))
        callee = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{WIDTH}f64")
        return builder.call(callee, values)

    return emit


def _arithmetic(name: str) -> Callable[..., Any]:
    # Contraction into fused multiply-adds is the only liberty: NaN must keep its meaning.
    return lambda builder, a, b: getattr(builder, name)(a, b, flags=("contract",))


def _comparison(symbol: str) -> Callable[..., Any]:
    name = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
    return lambda builder, a, b: getattr(builder, name)(symbol, a, b)


for _operands in (_lanes, _lanes), (_lanes, types.float64):
    for _name, _code in ("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv"):
        for _prefix in "", "i":
            _define(getattr(operator, _prefix + _name), _lanes, _arithmetic(_code), *_operands)
    for _name, _code in ("le", "<="), ("ge", ">="), ("eq", "=="), ("ne", "!="):
        _define(getattr(operator, _name), _mask, _comparison(_code), *_operands)
for _function in operator.and_, operator.iand:
    _define(_function, _mask, ir.IRBuilder.and_, _mask, _mask)
for _function in operator.or_, operator.ior:
    _define(_function, _mask, ir.IRBuilder.or_, _mask, _mask)
_define(operator.invert, _mask, ir.IRBuilder.not_, _mask)
_define(abs, _lanes, _call("fabs"), _lanes)
_define(operator.add, _pointer, lambda builder, a, n: builder.gep(a, [n]), _pointer, types.intp)


def _primitive(result: Any, *operands: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)` into a function that compiled code can call."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def typed(*_: Any) -> Any:
            return result(*operands), lambda context, builder, _, values: emit(builder, *values)

        typed.__name__ = emit.__name__
        typed.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        return intrinsic(typed)

    return decorate


@_primitive(_pointer, types.intp)
def pointer(builder: Any, address: Any) -> Any:
    """The vectors at an address, which must be a multiple of their size."""
    return builder.inttoptr(address, _VECTOR.as_pointer())


@_primitive(_lanes, types.float64)
def splat(builder: Any, value: Any) -> Any:
    """One number in every lane."""
    return _broadcast(builder, value)


@_primitive(_lanes)
def lane_numbers(builder: Any) -> Any:
    """0, 1, 2 and so on."""
    return _VECTOR([float(lane) for lane in range(WIDTH)])


@_primitive(_lanes, _lanes)
def sqrt(builder: Any, value: Any) -> Any:
    return _call("sqrt")(builder, value)


@_primitive(_lanes, _mask, _lanes, _lanes)
def where(builder: Any, mask: Any, yes: Any, no: Any) -> Any:
    return builder.select(mask, yes, no)


@_primitive(_lanes, _lanes)
def across(builder: Any, value: Any) -> Any:
    """The sum of the lanes, in every lane."""
    for bit in (1, 2, 4)[: WIDTH.bit_length() - 1]:
        others = _shuffle(builder, value, value, [n ^ bit for n in range(WIDTH)])
        value = builder.fadd(value, others)
    return value


@_primitive(types.boolean, _mask)
def any_lane(builder: Any, mask: Any) -> Any:
    bits = ir.IntType(WIDTH)
    return builder.icmp_unsigned("!=", builder.bitcast(mask, bits), bits(0))


@_primitive(types.void, types.intp)
def prefetch(builder: Any, address: Any) -> None:
    """Start to bring an address into the second-level cache. Any address is safe."""
    target = builder.inttoptr(address, cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INDEX, _INDEX, _INDEX])
    callee = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(callee, [target, _INDEX(0), _INDEX(2), _INDEX(1)])


# Lane i of the functions below is at `address + min(i, last) * stride`, in bytes. A group that is
# not full thus repeats its last problem, and touches no other memory.
_STRIDED = (types.intp,) * 3


def _places(builder: Any, kind: Any, address: Any, stride: Any, last: Any) -> list[Any]:
    lanes = [last.type(lane) for lane in range(WIDTH)]
    lanes = [builder.select(builder.icmp_signed("<", n, last), n, last) for n in lanes]
    offsets = [builder.mul(lane, stride) for lane in lanes]
    return [builder.inttoptr(builder.add(address, n), kind.as_pointer()) for n in offsets]


def _widened(builder: Any, vector: Any) -> Any:
    return vector if vector.type == _VECTOR else builder.fpext(vector, _VECTOR)


def _gather(dtype: str) -> Any:
    @_primitive(_lanes, *_STRIDED)
    def gather(builder: Any, address: Any, stride: Any, last: Any) -> Any:
        vector = ir.VectorType(_ELEMENTS[dtype], WIDTH)(ir.Undefined)
        for lane, place in enumerate(_places(builder, _ELEMENTS[dtype], address, stride, last)):
            vector = builder.insert_element(vector, builder.load(place, align=1), _INDEX(lane))
        return _widened(builder, vector)

    return gather


def _gather_tile(dtype: str) -> Any:
    """`WIDTH` consecutive elements of each problem, by whole loads and a transposition."""

    @_primitive(types.UniTuple(_lanes, WIDTH), *_STRIDED)
    def gather_tile(builder: Any, address: Any, stride: Any, last: Any) -> Any:
        places = _places(builder, ir.VectorType(_ELEMENTS[dtype], WIDTH), address, stride, last)
        rows = [_widened(builder, builder.load(place, align=1)) for place in places]
        for bit in (1, 2, 4)[: WIDTH.bit_length() - 1]:
            low = [WIDTH + n - bit if n & bit else n for n in range(WIDTH)]
            picks = low, [n + bit for n in low]
            rows = [
                _shuffle(builder, rows[n & ~bit], rows[n | bit], picks[bool(n & bit)])
                for n in range(WIDTH)
            ]
        return cgutils.pack_array(builder, rows)

    return gather_tile


def _scatter(dtype: str) -> Any:
    @_primitive(types.void, *_STRIDED, _lanes)
    def scatter(builder: Any, address: Any, stride: Any, last: Any, vector: Any) -> None:
        if dtype != "float64":
            convert = builder.fptosi if dtype == "int32" else builder.fptrunc
            vector = convert(vector, ir.VectorType(_ELEMENTS[dtype], WIDTH))
        for lane, place in enumerate(_places(builder, _ELEMENTS[dtype], address, stride, last)):
            builder.store(builder.extract_element(vector, _INDEX(lane)), place, align=1)

    return scatter


gather64, gather32 = _gather("float64"), _gather("float32")
gather_tile64, gather_tile32 = _gather_tile("float64"), _gather_tile("float32")
scatter64, scatter32, scatter_int = _scatter("float64"), _scatter("float32"), _scatter("int32")
