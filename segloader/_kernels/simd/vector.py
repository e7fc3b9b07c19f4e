"""Numba types for vectors of float32, int32 and booleans, with their arithmetic.

A scalar beside a vector is converted to the vector's type and repeated in every lane.
Integers wrap, and `>>` fills with zeros.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from segloader._kernels.compiling import intrinsic

LANES = 16


class Vector(types.Type):
    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(name=f"Vector({dtype})")


FLOATS, INTS, MASK = Vector(types.float32), Vector(types.int32), Vector(types.boolean)


def wide(element: ir.Type, lanes: int = LANES) -> ir.VectorType:
    return ir.VectorType(element, lanes)


I32 = ir.IntType(32)
LLVM = {FLOATS: wide(ir.FloatType()), INTS: wide(I32), MASK: wide(ir.IntType(1))}
LANE_NUMBERS = ir.Constant(LLVM[INTS], list(range(LANES)))


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, LLVM[kind])


def call(builder: Any, name: str, result: ir.Type, *args: Any, **options: Any) -> Any:
    """Emit a call to an LLVM intrinsic."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, args, **options)


def repeat(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(wide(scalar.type), None)
    first = builder.insert_element(empty, scalar, I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(LLVM[INTS], None))


def _spread(context: Any, builder: Any, kind: Vector, given: Any, values: Any) -> list[Any]:
    return [
        value
        if isinstance(t, Vector)
        else repeat(builder, context.cast(builder, value, t, kind.dtype))
        for t, value in zip(given, values, strict=True)
    ]


def _shared(*given: types.Type) -> Vector | None:
    """The one vector type among operands that are otherwise numbers."""
    kinds = {t for t in given if not isinstance(t, types.Number)}
    kind = kinds.pop() if len(kinds) == 1 else None
    return kind if isinstance(kind, Vector) else None


def _operator(op: Any, emit: Callable[..., Any], result: Vector | None = None) -> None:
    @type_callable(op)
    def _(_context: Any) -> Any:
        def typer(a: types.Type, b: types.Type) -> Vector | None:
            kind = _shared(a, b)
            return kind and (result or kind)

        return typer

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = next(t for t in signature.args if isinstance(t, Vector))
        return emit(builder, kind, *_spread(context, builder, kind, signature.args, args))

    for pair in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(op, *pair)(lower)


def _instruction(for_floats: str, for_ints: str) -> Callable[..., Any]:
    return lambda builder, kind, a, b: getattr(builder, for_floats if kind == FLOATS else for_ints)(
        a, b
    )


def _comparison(sign: str) -> Callable[..., Any]:
    return lambda builder, kind, a, b: (
        builder.fcmp_ordered(sign, a, b) if kind == FLOATS else builder.icmp_signed(sign, a, b)
    )


for _name, _floats, _ints in [
    ("add", "fadd", "add"),
    ("sub", "fsub", "sub"),
    ("mul", "fmul", "mul"),
    ("truediv", "fdiv", "sdiv"),
    ("and", "and_", "and_"),
    ("or", "or_", "or_"),
    ("xor", "xor", "xor"),
    ("lshift", "shl", "shl"),
    ("rshift", "lshr", "lshr"),
]:
    for _form in (f"__{_name}__", f"__i{_name}__"):
        _operator(getattr(operator, _form), _instruction(_floats, _ints))
for _name, _sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _operator(getattr(operator, _name), _comparison(_sign), MASK)


def _lanewise(kind: Vector | None, given: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
    """An intrinsic's signature and code, for operands and a result that are all of one kind."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        assert kind is not None
        return emit(builder, *_spread(context, builder, kind, signature.args, args))

    return kind and (kind(*given), lower)


def _float_function(name: str) -> Callable[..., Any]:
    return lambda builder, *args: call(builder, f"llvm.{name}.v{LANES}f32", LLVM[FLOATS], *args)


def _extreme(sign: str, kind: Vector | None) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(_comparison(sign)(builder, kind, a, b), a, b)


@intrinsic
def minimum(_: Any, a: Any, b: Any) -> Any:
    """The smaller in each lane; `b` where `a` is NaN."""
    return _lanewise(_shared(a, b), (a, b), _extreme("<", _shared(a, b)))


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """The larger in each lane; `b` where `a` is NaN."""
    return _lanewise(_shared(a, b), (a, b), _extreme(">", _shared(a, b)))


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, in one instruction where the CPU has it."""
    return _lanewise(FLOATS, (a, b, c), _float_function("fmuladd"))


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    return _lanewise(FLOATS, (a,), _float_function("sqrt"))


@intrinsic
def floor(_: Any, a: Any) -> Any:
    return _lanewise(FLOATS, (a,), _float_function("floor"))


@intrinsic
def floats(_: Any, a: Any) -> Any:
    """Convert a vector of integers, or repeat a number."""
    return _lanewise(FLOATS, (a,), lambda b, v: b.sitofp(v, LLVM[FLOATS]) if a == INTS else v)


@intrinsic
def ints(_: Any, a: Any) -> Any:
    """Truncate a vector of floats, which must fit, or repeat a number."""
    return _lanewise(INTS, (a,), lambda b, v: b.fptosi(v, LLVM[INTS]) if a == FLOATS else v)


@intrinsic
def recast(_: Any, a: Any) -> Any:
    """The same bits, as integers if they were floats and as floats if they were integers."""
    kind = INTS if a == FLOATS else FLOATS
    return _lanewise(kind, (a,), lambda builder, v: builder.bitcast(v, LLVM[kind]))


@intrinsic
def lane_numbers(_: Any) -> Any:
    return _lanewise(INTS, (), lambda builder: LANE_NUMBERS)


@intrinsic
def reverse(_: Any, a: Any) -> Any:
    order = ir.Constant(LLVM[INTS], list(range(LANES))[::-1])
    return _lanewise(a, (a,), lambda builder, v: builder.shuffle_vector(v, v, order))


@intrinsic
def select(_: Any, mask: Any, a: Any, b: Any) -> Any:
    """`a` where the mask is set and `b` elsewhere."""
    return _lanewise(_shared(a, b), (mask, a, b), lambda builder, *args: builder.select(*args))


@intrinsic
def any_lane(_: Any, mask: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = ir.IntType(LANES)
        return builder.icmp_unsigned("!=", builder.bitcast(args[0], bits), bits(0))

    return types.boolean(MASK), lower


def _reduction(emit: Callable[..., Any]) -> Any:
    """Fold the lanes of a float vector in halves: a fixed order, so sums repeat."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, half = args[0], LANES // 2
        while half:
            turned = ir.Constant(LLVM[INTS], [lane ^ half for lane in range(LANES)])
            value = emit(builder, value, builder.shuffle_vector(value, value, turned))
            half //= 2
        return builder.extract_element(value, I32(0))

    return types.float32(FLOATS), lower


@intrinsic
def total(_: Any, a: Any) -> Any:
    return _reduction(lambda builder, x, y: builder.fadd(x, y))


@intrinsic
def least(_: Any, a: Any) -> Any:
    return _reduction(_extreme("<", FLOATS))


@intrinsic
def greatest(_: Any, a: Any) -> Any:
    return _reduction(_extreme(">", FLOATS))
