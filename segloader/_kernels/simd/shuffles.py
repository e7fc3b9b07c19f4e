"""Moving elements from one place in a vector to another."""

from typing import Any

from llvmlite import ir
from numba import types

from segloader._kernels.compiling import intrinsic
from segloader._kernels.simd.memory import place
from segloader._kernels.simd.vector import FLOATS, I32, LANES, repeat, wide

_I8, _I64 = ir.IntType(8), ir.IntType(64)
_QUAD, _REALS = wide(ir.FloatType(), 4), types.CPointer(types.float32)


def _shuffle(builder: Any, a: Any, b: Any, order: Any) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(wide(I32, len(order)), list(order)))


def _joined(builder: Any, *parts: Any) -> Any:
    """Two or four vectors as one."""
    if len(parts) == 4:
        parts = _joined(builder, *parts[:2]), _joined(builder, *parts[2:])
    return _shuffle(builder, parts[0], parts[1], range(2 * parts[0].type.count))


def _at(builder: Any, base: Any, stride: Any, row: int, column: int, kind: ir.Type) -> Any:
    return place(builder, base, builder.add(builder.mul(stride, _I64(row)), _I64(column)), kind)


@intrinsic
def transpose(_: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> Any:
    """Write the columns of `LANES` rows of `LANES` floats as rows.

    It goes by eight rows of four, which need no shuffle across the halves of a 256-bit register.
    """

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def quad(row: int, column: int) -> Any:
            return builder.load(_at(builder, args[0], args[1], row, column, _QUAD), align=1)

        def in_halves(a: Any, b: Any, order: list[int]) -> Any:
            return _shuffle(builder, a, b, order + [lane + 4 for lane in order])

        for column in range(0, LANES, 4):
            for row in range(0, LANES, 8):
                a, b, c, d = (
                    _joined(builder, quad(row + k, column), quad(row + k + 4, column))
                    for k in range(4)
                )
                for pair, zipped in enumerate(([0, 8, 1, 9], [2, 10, 3, 11])):
                    first, second = in_halves(a, b, zipped), in_halves(c, d, zipped)
                    for k, order in enumerate(([0, 1, 8, 9], [2, 3, 10, 11])):
                        value = in_halves(first, second, order)
                        into = _at(
                            builder, args[2], args[3], column + 2 * pair + k, row, value.type
                        )
                        builder.store(value, into, align=1)

    return types.none(_REALS, types.int64, _REALS, types.int64), lower


@intrinsic
def load_quads(_: Any, base: Any, stride: Any) -> Any:
    """Four floats from each of four rows."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = (
            builder.load(_at(builder, args[0], args[1], row, 0, _QUAD), align=1) for row in range(4)
        )
        return _joined(builder, *rows)

    return FLOATS(_REALS, types.int64), lower


@intrinsic
def interleaved(_: Any, vectors: Any) -> Any:
    """As many vectors as it is given, two to four, that take their lanes in turn."""
    count = len(vectors)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        given = [builder.extract_value(args[0], min(k, count - 1)) for k in range(4)]
        halves = _joined(builder, *given[:2]), _joined(builder, *given[2:])
        order = [n % count * LANES + n // count for n in range(count * LANES)]
        parts = [_shuffle(builder, *halves, order[k * LANES :][:LANES]) for k in range(count)]
        return context.make_tuple(builder, vectors, parts)

    return vectors(vectors), lower


@intrinsic
def pick_bytes(_: Any, target: Any, source: Any, indices: Any) -> Any:
    """`target[k] = source[indices[k]]` for `LANES` bytes, out of twice as many that are all read.

    LLVM turns each half's look-ups into the CPU's one instruction for it.
    """

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = wide(_I8)

        def read(base: Any, index: int) -> Any:
            return builder.load(place(builder, base, _I64(index), vector), align=1)

        wanted, last = read(args[2], 0), repeat(builder, _I8(LANES - 1))
        within, found = builder.and_(wanted, last), []
        for window in (read(args[1], 0), read(args[1], LANES)):
            picked = vector(None)
            for lane in map(I32, range(LANES)):
                byte = builder.extract_element(window, builder.extract_element(within, lane))
                picked = builder.insert_element(picked, byte, lane)
            found.append(picked)
        result = builder.select(builder.icmp_signed(">", wanted, last), found[1], found[0])
        builder.store(result, place(builder, args[0], _I64(0), vector), align=1)

    octets = types.CPointer(types.uint8)
    return types.none(octets, octets, octets), lower
