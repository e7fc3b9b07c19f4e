"""Vector loads and stores. Nothing is bounds-checked: indices are the kernel's duty."""

from typing import Any

from llvmlite import ir
from numba import types

from segloader._kernels.compiling import intrinsic
from segloader._kernels.simd.vector import (
    FLOATS,
    I32,
    INTS,
    LANE_NUMBERS,
    LANES,
    LLVM,
    MASK,
    call,
    repeat,
    wide,
)

_I8, _I64 = ir.IntType(8), ir.IntType(64)


def _name(vector: ir.VectorType) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _kind(dtype: types.Type) -> Any:
    return FLOATS if dtype == types.float32 else INTS


def _widen(builder: Any, value: Any, dtype: Any) -> Any:
    if dtype.bitwidth == 32:
        return value
    return (builder.sext if dtype.signed else builder.zext)(value, LLVM[INTS])


def place(builder: Any, base: Any, index: Any, kind: ir.Type) -> Any:
    """The element at `index`, as the start of something of another kind."""
    return builder.bitcast(builder.gep(base, [index]), kind.as_pointer())


def _first(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", LANE_NUMBERS, repeat(builder, builder.trunc(count, I32)))


@intrinsic
def pointer(_: Any, array: Any) -> Any:
    """The first element's address. It keeps nothing alive: take it from arguments alone."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return (types.CPointer(array.dtype)(array), lower) if array.layout == "C" else None


@intrinsic
def pointer_at(_: Any, address: Any, dtype: Any) -> Any:
    """An address as a pointer to elements of a type such as `np.float32`."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(dtype.dtype)(types.int64, dtype), lower


@intrinsic
def address_of(_: Any, base: Any, index: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(builder.gep(args[0], [args[1]]), _I64)

    return types.int64(base, types.int64), lower


@intrinsic
def shifted(_: Any, base: Any, index: Any) -> Any:
    """A pointer to the element at `index`."""
    return base(base, types.int64), lambda _, builder, __, args: builder.gep(args[0], [args[1]])


@intrinsic
def fill_bytes(_: Any, address: Any, value: Any, count: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        target = builder.inttoptr(args[0], _I8.as_pointer())
        call(builder, "llvm.memset.p0.i64", ir.VoidType(), target, *args[1:], ir.IntType(1)(0))

    return types.none(types.int64, types.uint8, types.int64), lower


@intrinsic
def load(_: Any, base: Any, index: Any, count: Any) -> Any:
    """Read up to `count` elements from `index` on; further lanes are 0."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = wide(context.get_data_type(base.dtype))
        address = place(builder, args[0], args[1], vector)
        is_whole = builder.icmp_signed(">=", args[2], _I64(LANES))
        with builder.if_else(is_whole, likely=True) as (then, otherwise):
            with then:
                plain = builder.load(address, align=1), builder.block
            with otherwise:
                name = f"llvm.masked.load.{_name(vector)}.p0"
                mask = _first(builder, args[2])
                part = (
                    call(builder, name, vector, address, I32(1), mask, vector(None)),
                    builder.block,
                )
        value = builder.phi(vector)
        value.add_incoming(*plain)
        value.add_incoming(*part)
        return _widen(builder, value, base.dtype)

    return _kind(base.dtype)(base, types.int64, types.int64), lower


@intrinsic
def store(_: Any, base: Any, index: Any, value: Any, count: Any) -> Any:
    """Write up to `count` lanes from `index` on; integers are cut to the element's width."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = wide(context.get_data_type(base.dtype))
        address = place(builder, args[0], args[1], vector)
        lanes = args[2] if base.dtype.bitwidth == 32 else builder.trunc(args[2], vector)
        is_whole = builder.icmp_signed(">=", args[3], _I64(LANES))
        with builder.if_else(is_whole, likely=True) as (then, otherwise):
            with then:
                builder.store(lanes, address, align=1)
            with otherwise:
                name = f"llvm.masked.store.{_name(vector)}.p0"
                call(builder, name, ir.VoidType(), lanes, address, I32(1), _first(builder, args[3]))

    return types.none(base, types.int64, _kind(base.dtype), types.int64), lower


@intrinsic
def whole(_: Any, base: Any, index: Any) -> Any:
    """`load` for all lanes, which compiles much more quickly."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = wide(context.get_data_type(base.dtype))
        return _widen(
            builder, builder.load(place(builder, args[0], args[1], vector), align=1), base.dtype
        )

    return _kind(base.dtype)(base, types.int64), lower


@intrinsic
def put(_: Any, base: Any, index: Any, value: Any) -> Any:
    """`store` for all lanes."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = wide(context.get_data_type(base.dtype))
        lanes = args[2] if base.dtype.bitwidth == 32 else builder.trunc(args[2], vector)
        builder.store(lanes, place(builder, args[0], args[1], vector), align=1)

    return types.none(base, types.int64, _kind(base.dtype)), lower


@intrinsic
def stream(_: Any, base: Any, index: Any, value: Any) -> Any:
    """`put` for floats on a 64-byte boundary, past the caches. `end_streams` must follow."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        written = builder.store(args[2], place(builder, args[0], args[1], LLVM[FLOATS]), align=64)
        written.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

    return types.none(types.CPointer(types.float32), types.int64, FLOATS), lower


@intrinsic
def end_streams(_: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.fence("seq_cst")

    return types.none(), lower


@intrinsic
def prefetch(_: Any, base: Any, index: Any) -> Any:
    """Ask for an element's cache line to be brought into the second-level cache."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = place(builder, args[0], args[1], _I8)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))

    return types.none(base, types.int64), lower


@intrinsic
def pick(_: Any, base: Any, index: Any) -> Any:
    """Read one float for each lane of `index`."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        addresses = builder.gep(args[0], [args[1]], source_etype=ir.FloatType())
        addresses.type = wide(args[0].type)  # llvmlite does not know that vectors give vectors
        every, zeros = ir.Constant(LLVM[MASK], [1] * LANES), LLVM[FLOATS](None)
        name = f"llvm.masked.gather.v{LANES}f32.v{LANES}p0"
        return call(builder, name, LLVM[FLOATS], addresses, I32(4), every, zeros)

    return FLOATS(types.CPointer(types.float32), INTS), lower


@intrinsic
def gather(_: Any, base: Any, indices: Any) -> Any:
    """Read an integer for each of `LANES` indices in memory, by plain loads."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = wide(context.get_data_type(base.dtype))(None)
        for lane in range(LANES):
            index = builder.load(builder.gep(args[1], [_I64(lane)]))
            found = builder.load(builder.gep(args[0], [builder.sext(index, _I64)]))
            value = builder.insert_element(value, found, I32(lane))
        return _widen(builder, value, base.dtype)

    return INTS(base, types.CPointer(types.int32)), lower


# Pairs of floats are put in this order, from which no shuffle crosses a 256-bit register's halves.
_PAIR_PLACES = [start + k for start in range(0, LANES, 8) for k in (0, 1, 4, 5, 2, 3, 6, 7)]


def _float_halves(builder: Any, pairs: Any) -> list[Any]:
    both = builder.bitcast(pairs, wide(ir.FloatType(), 2 * LANES))
    picks = [ir.Constant(LLVM[INTS], [2 * at + k for at in _PAIR_PLACES]) for k in (0, 1)]
    return [builder.shuffle_vector(both, both, pick) for pick in picks]


@intrinsic
def gather_pairs(_: Any, base: Any, indices: Any, offsets: Any) -> Any:
    """For each offset, the elements that far on from `LANES` indices in memory, and the next ones.

    The result has two vectors of floats for each offset. A pair takes one plain load.
    """
    dtype, bits = base.dtype, base.dtype.bitwidth
    word, places = ir.IntType(2 * bits), _PAIR_PLACES if bits == 32 else range(LANES)

    def halves(builder: Any, both: Any) -> list[Any]:
        if bits == 32:
            return _float_halves(builder, both)
        both = builder.zext(both, LLVM[INTS])  # little-endian halves of a word
        down = builder.ashr if dtype.signed else builder.lshr
        tops = [builder.shl(both, repeat(builder, I32(32 - bits * k))) for k in (1, 2)]
        parts = [down(top, repeat(builder, I32(32 - bits))) for top in tops]
        return [builder.sitofp(part, LLVM[FLOATS]) for part in parts]

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        steps = (builder.extract_value(args[2], n) for n in range(len(offsets)))
        starts = [builder.gep(args[0], [step]) for step in steps]
        found = [wide(word)(None) for _ in starts]
        for lane in range(LANES):
            index = builder.sext(builder.load(builder.gep(args[1], [_I64(lane)])), _I64)
            for n, start in enumerate(starts):
                pair = builder.load(place(builder, start, index, word), align=1)
                found[n] = builder.insert_element(found[n], pair, I32(places[lane]))
        vectors = [half for both in found for half in halves(builder, both)]
        return context.make_tuple(builder, signature.return_type, vectors)

    steps = types.UniTuple(types.int64, len(offsets))
    return types.UniTuple(FLOATS, 2 * len(offsets))(base, indices, steps), lower


@intrinsic
def scratch_like(_: Any, base: Any, count: Any) -> Any:
    """`scratch` for the type that `base` points to."""
    return _on_stack(base.dtype, base, count)


@intrinsic
def scratch(_: Any, dtype: Any, count: Any) -> Any:
    """Room on the stack for a constant `count` of elements, aligned to a cache line."""
    return _on_stack(dtype.dtype, dtype, count)


def _on_stack(element: Any, given: Any, count: Any) -> Any:
    if not isinstance(count, types.IntegerLiteral):
        return None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            room = builder.alloca(context.get_data_type(element), size=count.literal_value)
        room.align = 64
        return room

    return types.CPointer(element)(given, count), lower
