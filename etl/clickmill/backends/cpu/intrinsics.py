"""This module provides machine operations that Numba lacks, written as portable LLVM IR.

They index raw memory. With NUMBA_BOUNDSCHECK=1 they are checked like any array access.
"""

from typing import Any

from llvmlite import ir

from clickmill.backends.cpu.jit import arrayobj, cgutils, helper, types
from clickmill.backends.cpu.jit import intrinsic as intrinsic

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)

MASK_BYTES = 64
"""`match_mask` compares this many bytes at once, one for each bit of its result."""
CACHE_LINE_BYTES = 64


def splat(builder: Any, value: Any, lanes: int) -> Any:
    """Emits a vector that has `value` in every lane."""
    undefined = ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined)
    first = builder.insert_element(undefined, value, I32(0))
    return builder.shuffle_vector(first, undefined, ir.Constant(ir.VectorType(I32, lanes), None))


def pointer(
    context: Any, builder: Any, array_type: Any, array: Any, offset: Any, target_type: Any
) -> Any:
    """Emits a pointer to the `target_type` value at flat index `offset` of a C-ordered array."""
    view = context.make_array(array_type)(context, builder, array)
    if context.enable_boundscheck:
        item_count = context.get_abi_sizeof(target_type) * 8 // array_type.dtype.bitwidth
        for index in offset, builder.add(offset, I64(item_count - 1)):
            cgutils.do_boundscheck(context, builder, index, view.nitems)
    return builder.bitcast(builder.gep(view.data, [offset]), target_type.as_pointer())


@intrinsic
def uint32_array_at(_: Any, address: Any, size: Any) -> Any:
    """Returns a read-only view of `size` uint32 values in memory that the caller keeps alive."""
    return _array_at(types.uint32)


@intrinsic
def int32_array_at(_: Any, address: Any, size: Any) -> Any:
    """Returns a read-only view of `size` int32 values in memory that the caller keeps alive."""
    return _array_at(types.int32)


def _array_at(dtype: Any) -> Any:
    """Does the work of Numba's `carray`, which needs the reference counting that kernels lack."""
    array_type = types.Array(dtype, 1, "C", readonly=True)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address, size = args
        view = context.make_array(array_type)(context, builder)
        data = builder.inttoptr(address, view.data.type)
        item_bytes = I64(dtype.bitwidth // 8)
        arrayobj.populate_array(view, data, [size], [item_bytes], item_bytes, meminfo=None)
        return view._getvalue()

    return array_type(types.int64, types.int64), generate


@intrinsic
def load_word(_: Any, data: Any, offset: Any) -> Any:
    """Returns the eight bytes from `data[offset]` on as a uint64, with the first byte lowest."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(pointer(context, builder, data, args[0], args[1], I64), align=1)

    return types.uint64(data, types.int64), generate


@intrinsic
def store_word(_: Any, data: Any, offset: Any, word: Any) -> Any:
    """Writes a uint64 to the eight bytes from `data[offset]` on, lowest byte first."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        builder.store(args[2], pointer(context, builder, data, args[0], args[1], I64), align=1)
        return context.get_dummy_value()

    return types.void(data, types.int64, types.uint64), generate


@intrinsic
def match_mask(_: Any, data: Any, offset: Any, byte: Any) -> Any:
    """Returns a mask of 64 bits, in which bit i is set if `data[offset + i]` equals `byte`."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        source = pointer(context, builder, data, args[0], args[1], ir.VectorType(I8, MASK_BYTES))
        pattern = splat(builder, builder.trunc(args[2], I8), MASK_BYTES)
        return builder.bitcast(
            builder.icmp_unsigned("==", builder.load(source, align=1), pattern), I64
        )

    return types.uint64(data, types.int64, types.int64), generate


@intrinsic
def trailing_zeros(_: Any, word: Any) -> Any:
    """Returns the position of the lowest set bit of a uint64, or 64 if no bit is set."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.false_bit)

    return types.int64(types.uint64), generate


@intrinsic
def count_ones(_: Any, word: Any) -> Any:
    """Returns the number of set bits in a uint64."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.uint64), generate


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Starts loading flat index `offset` into the cache. An index out of range is harmless."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), I8.as_pointer())
        function_type = ir.FunctionType(ir.VoidType(), [address.type, I32, I32, I32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        for_reading = I32(0)
        keep_in_all_caches = I32(3)
        data_cache = I32(1)
        builder.call(function, [address, for_reading, keep_in_all_caches, data_cache])
        return context.get_dummy_value()

    return types.void(array, types.int64), generate


@helper
def prefetch_range(array: Any, first: int, size: int) -> None:
    """Starts loading `size` elements from flat index `first` on, a cache line at a time."""
    for offset in range(first, first + size, CACHE_LINE_BYTES // array.itemsize):
        prefetch(array, offset)
