"""Machine operations that Numba lacks, as portable LLVM IR.

They index raw memory. With NUMBA_BOUNDSCHECK=1 they are checked like any array access.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as numba_intrinsic
from numba.np.arrayobj import populate_array

from clickmill.backends.cpu.jit import helper

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)

MASK_BYTES = CACHE_LINE_BYTES = 64


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    return numba_intrinsic(definition)  # type: ignore[no-any-return]


def splat(builder: Any, value: Any, lanes: int) -> Any:
    """A vector with `value` in every lane."""
    blank = ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined)
    first = builder.insert_element(blank, value, I32(0))
    return builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(I32, lanes), None))


def pointer(context: Any, builder: Any, kind: Any, array: Any, at: Any, to: Any) -> Any:
    """A pointer to the `to` that starts at flat index `at` of a C-ordered array."""
    view = context.make_array(kind)(context, builder, array)
    if context.enable_boundscheck:
        items = context.get_abi_sizeof(to) * 8 // kind.dtype.bitwidth
        for index in at, builder.add(at, I64(items - 1)):
            cgutils.do_boundscheck(context, builder, index, view.nitems)
    return builder.bitcast(builder.gep(view.data, [at]), to.as_pointer())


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
        populate_array(view, data, [size], [item_bytes], item_bytes, meminfo=None)
        return view._getvalue()

    return array_type(types.int64, types.int64), generate


@intrinsic
def load_word(_: Any, data: Any, at: Any) -> Any:
    """The eight bytes from `data[at]`, the first of them lowest."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(pointer(context, builder, data, args[0], args[1], I64), align=1)

    return types.uint64(data, types.int64), generate


@intrinsic
def store_word(_: Any, data: Any, at: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        builder.store(args[2], pointer(context, builder, data, args[0], args[1], I64), align=1)
        return context.get_dummy_value()

    return types.void(data, types.int64, types.uint64), generate


@intrinsic
def match_mask(_: Any, data: Any, at: Any, byte: Any) -> Any:
    """Bit i tells whether `data[at + i]` is `byte`, for 64 bytes at once."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        source = pointer(context, builder, data, args[0], args[1], ir.VectorType(I8, MASK_BYTES))
        wanted = splat(builder, builder.trunc(args[2], I8), MASK_BYTES)
        return builder.bitcast(
            builder.icmp_unsigned("==", builder.load(source, align=1), wanted), I64
        )

    return types.uint64(data, types.int64, types.int64), generate


@intrinsic
def trailing_zeros(_: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.false_bit)

    return types.int64(types.uint64), generate


@intrinsic
def count_ones(_: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.uint64), generate


@intrinsic
def prefetch(_: Any, array: Any, at: Any) -> Any:
    """Start loading flat index `at` into the cache. An address out of range is harmless."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), I8.as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [address.type, I32, I32, I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, keep_in_all_caches, data_cache = I32(0), I32(3), I32(1)
        builder.call(function, [address, for_reading, keep_in_all_caches, data_cache])
        return context.get_dummy_value()

    return types.void(array, types.int64), generate


@helper
def prefetch_range(array: Any, first: int, size: int) -> None:
    for at in range(first, first + size, CACHE_LINE_BYTES // array.itemsize):
        prefetch(array, at)
