"""Loop bodies that look up voxel after voxel, on four lanes.

On whole vectors, their indices and partly filled registers do not fit the CPU's registers, and they
take half as long again.
"""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types

from segloader._kernels.compiling import intrinsic
from segloader._kernels.simd.memory import place
from segloader._kernels.simd.vector import I32, call, wide

QUAD = 4
UNIT = 1 << 14
"""The weight 1. A position along y is rounded to that part of a voxel, as float32's is at 1000."""
_ROUNDER, _ROUNDER_BITS = 2.0**23, 0x4B000000  # adding it leaves a whole number in the lowest bits
_I8, _I16, _I64 = ir.IntType(8), ir.IntType(16), ir.IntType(64)
_FLOATS, _INTS, _SHORTS = wide(ir.FloatType(), QUAD), wide(I32, QUAD), wide(_I16, 2 * QUAD)


def _all(kind: ir.VectorType, number: float) -> ir.Constant:
    return ir.Constant(kind, [number] * kind.count)


def _fma(builder: Any, *args: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{QUAD}f32", _FLOATS, *args)


def _read(builder: Any, base: Any, n: int = 0) -> Any:
    return builder.load(place(builder, base, _I64(QUAD * n), _FLOATS), align=4)


def _shuffle(builder: Any, a: Any, b: Any, order: Any) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(_INTS, list(order)))


@intrinsic
def chord_quad(_: Any, table: Any, x: Any, target: Any, scale: Any, shift: Any) -> Any:
    """Write (intercept + slope * x) * scale + shift, with the pair that x's upper 16 bits name."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pair, halves, shorts = ir.DoubleType(), [], builder.bitcast(args[1], _I16.as_pointer())
        for first in (0, 2):
            two = wide(pair, 2)(None)
            for k in (0, 1):
                upper = builder.gep(shorts, [_I64(2 * (first + k) + 1)])
                at = builder.shl(builder.zext(builder.load(upper), _I64), _I64(1))
                found = builder.load(place(builder, args[0], at, pair), align=4)
                two = builder.insert_element(two, found, I32(k))
            halves.append(builder.bitcast(two, _FLOATS))
        low, high = halves
        intercept, slope = (_shuffle(builder, low, high, range(k, 2 * QUAD, 2)) for k in (0, 1))
        value = _fma(builder, slope, _read(builder, args[1]), intercept)
        ends = (builder.insert_element(_FLOATS(None), number, I32(0)) for number in args[3:])
        value = _fma(builder, value, *(_shuffle(builder, end, end, [0] * QUAD) for end in ends))
        builder.store(value, place(builder, args[2], _I64(0), _FLOATS), align=4)

    return types.none(table, x, target, types.float32, types.float32), lower


def _squares(builder: Any, planes: list[Any], corners: Any, row: Any) -> list[Any]:
    """For each plane, lanes of four bytes: a pair of neighbours, and the pair a row on."""
    found = [_SHORTS(None) for _ in planes]
    for lane in range(QUAD):
        index = builder.sext(builder.load(builder.gep(corners, [_I64(lane)])), _I64)
        for half, at in enumerate((index, builder.add(index, row))):
            for n, plane in enumerate(planes):
                pair = builder.load(place(builder, plane, at, _I16), align=1)
                found[n] = builder.insert_element(found[n], pair, I32(2 * lane + half))
    return found


def _weighed(builder: Any, column: Any, weights: Any) -> Any:
    """Each lane's two products, summed. LLVM turns it into the CPU's one instruction for it."""
    both = builder.mul(*(builder.sext(each, wide(I32, 2 * QUAD)) for each in (column, weights)))
    return builder.add(*(_shuffle(builder, both, both, range(k, 2 * QUAD, 2)) for k in (0, 1)))


@intrinsic
def blend_quad(
    _: Any, planes: Any, corners: Any, row: Any, shares: Any, numbers: Any, targets: Any, label: Any
) -> Any:
    """`planes` are the addresses of the label and the channels, and `targets` the channels' own.

    `shares` point to those along z, y and x. `numbers` points to pairs of floats, each four times:
    the shares along y and x from which the label's next voxel is nearer, and then each channel's
    scale, for a `UNIT`, and offset.
    """

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def entries(n: int) -> list[Any]:
            return [builder.extract_value(args[n], k) for k in range(len(signature.args[n]))]

        read = partial(_read, builder)
        starts = [builder.inttoptr(address, _I8.as_pointer()) for address in entries(0)]
        codes, *channels = _squares(builder, starts, args[1], args[2])
        fz, fy, fx = map(read, entries(3))
        inside = builder.fcmp_ordered(">=", fz, _FLOATS(None))
        below = _fma(builder, fy, _all(_FLOATS, UNIT), _all(_FLOATS, _ROUNDER))
        below = builder.bitcast(below, _INTS)
        above = builder.sub(_all(_INTS, UNIT + _ROUNDER_BITS), below)
        weights = builder.bitcast(builder.add(builder.shl(below, _all(_INTS, 16)), above), _SHORTS)
        for n, (pairs, target) in enumerate(zip(channels, entries(5), strict=True), 1):
            left = _weighed(builder, builder.and_(pairs, _all(_SHORTS, 255)), weights)
            right = _weighed(builder, builder.lshr(pairs, _all(_SHORTS, 8)), weights)
            rise, left = (builder.sitofp(v, _FLOATS) for v in (builder.sub(right, left), left))
            value = _fma(builder, rise, fx, left)
            value = _fma(builder, value, read(args[4], 2 * n), read(args[4], 2 * n + 1))
            value = builder.select(inside, value, _FLOATS(None))
            builder.store(value, builder.inttoptr(target, _FLOATS.as_pointer()), align=4)
        bits = _INTS(None)
        for n, (share, step) in enumerate(((fy, 16), (fx, 8))):
            is_past = builder.fcmp_ordered(">=", share, read(args[4], n))
            bits = builder.or_(bits, builder.select(is_past, _all(_INTS, step), _INTS(None)))
        codes = builder.lshr(builder.bitcast(codes, _INTS), bits)
        classes = builder.trunc(builder.select(inside, codes, _INTS(None)), wide(_I8, QUAD))
        builder.store(classes, place(builder, args[6], _I64(0), classes.type), align=1)

    return types.none(planes, corners, types.int64, shares, numbers, targets, label), lower
