"""This module writes the function through which Python calls a kernel, in LLVM IR.

The entry point checks and unpacks the arguments, runs the kernel without the GIL, and returns the
result as a Python object. Numba's own wrapper does the same, but it calls into Numba's extension
modules. This one needs only Python's C API.

It takes two tuples: the signature's `expected_objects`, and the arguments. It returns
NotImplemented if an argument is not the array or tuple that the signature describes. If the kernel
raises an exception, it returns Ellipsis, because Numba describes the exception only as a pickle.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.np.arrayobj import populate_array

POINTER, C_INT, SIZE = cgutils.voidptr_t, cgutils.int32_t, cgutils.intp_t
# These are the first fields of a NumPy array after the object header. NumPy's C API fixes them.
ARRAY_FIELDS = ir.LiteralStructType(
    [POINTER, C_INT, SIZE.as_pointer(), SIZE.as_pointer(), POINTER, POINTER, C_INT]
)
DATA, NDIM, SHAPE, STRIDES, BASE, DTYPE, FLAGS = range(7)
C_CONTIGUOUS, WRITEABLE = 0x1, 0x400
OBJECT_HEADER_BYTES = object.__basicsize__
PY_EQ = 2


def write_entry_point(context: Any, compiled: Any, symbol: str) -> ir.Module:
    """Returns a module with the entry point of a function that Numba has compiled."""
    argument_types, result_type = compiled.signature.args, compiled.signature.return_type
    module = context.create_module(symbol)
    function = ir.Function(module, ir.FunctionType(POINTER, [POINTER, POINTER]), symbol)
    builder = ir.IRBuilder(function.append_basic_block())
    python = context.get_python_api(builder)
    expected, given = function.args
    arguments = _Unpacker(context, python).items(argument_types, expected, given)

    callee = context.declare_function(module, compiled.fndesc)
    thread_state = python.save_thread()
    # Inlined here, a kernel's loops would lose registers to the entry point's own values.
    status, result = context.call_conv.call_function(
        builder, callee, result_type, argument_types, arguments, attrs=["noinline"]
    )
    python.restore_thread(thread_state)

    with builder.if_then(status.is_error, likely=False):
        _return_singleton(python, "_Py_EllipsisObject")
    builder.ret(python.from_native_return(result_type, result, None))
    return module


def _return_singleton(python: Any, c_name: str) -> None:
    """Emits the return of one of Python's built-in constants, given its name in the C API."""
    singleton = python.get_c_object(c_name)
    python.incref(singleton)
    python.builder.ret(singleton)


class _Unpacker:
    """An object that emits the code which turns Python objects into native values."""

    def __init__(self, context: Any, python: Any) -> None:
        self._context = context
        self._python = python
        self._builder = builder = python.builder
        self._mismatch = builder.append_basic_block("mismatch")
        with builder.goto_block(self._mismatch):
            _return_singleton(python, "_Py_NotImplementedStruct")

    def items(self, item_types: Any, expected: Any, value: Any) -> list[Any]:
        """Emits the native values of the items of a tuple."""
        python = self._python
        self._require_equal(python.tuple_size(value), SIZE(len(item_types)))
        return [
            self._unpack(item_type, *(python.tuple_getitem(t, index) for t in (expected, value)))
            for index, item_type in enumerate(item_types)
        ]

    def _unpack(self, value_type: Any, expected: Any, value: Any) -> Any:
        python, builder = self._python, self._builder
        if isinstance(value_type, types.Array):
            return self._array(value_type, expected, value)
        if isinstance(value_type, types.BaseTuple):
            self._require_equal(self._class_of(value), python.get_c_object("PyTuple_Type"))
            items = self.items(value_type, expected, value)
            return self._context.make_tuple(builder, value_type, items)
        if value_type == types.int64:  # Numba's own conversion would round a float silently.
            scalar = python.long_as_longlong(value)
        else:
            scalar = python.to_native_value(value_type, value).value
        with builder.if_then(python.c_api_error(), likely=False):
            builder.ret(python.get_null_object())
        return scalar

    def _array(self, array_type: Any, expected: Any, value: Any) -> Any:
        context, python, builder = self._context, self._python, self._builder
        array_class, dtype = (python.tuple_getitem(expected, index) for index in range(2))
        self._require_call("PyType_IsSubtype", self._class_of(value), array_class)
        address = builder.gep(value, [SIZE(OBJECT_HEADER_BYTES)])
        fields = builder.bitcast(address, ARRAY_FIELDS.as_pointer())

        def field(index: int) -> Any:
            return builder.load(cgutils.gep(builder, fields, 0, index))

        self._require_call("PyObject_RichCompareBool", field(DTYPE), dtype, C_INT(PY_EQ))
        self._require_equal(field(NDIM), C_INT(array_type.ndim))
        flags = C_CONTIGUOUS if array_type.layout == "C" else 0
        flags |= WRITEABLE if array_type.mutable else 0
        self._require_equal(builder.and_(field(FLAGS), C_INT(flags)), C_INT(flags))

        shape, strides = (
            [builder.load(cgutils.gep(builder, sizes, axis)) for axis in range(array_type.ndim)]
            for sizes in (field(SHAPE), field(STRIDES))
        )
        array = context.make_array(array_type)(context, builder)
        data = builder.bitcast(field(DATA), array.data.type)
        item_bytes = context.get_abi_sizeof(context.get_data_type(array_type.dtype))
        populate_array(array, data, shape, strides, item_bytes, meminfo=None)
        return array._getvalue()

    def _class_of(self, value: Any) -> Any:
        builder = self._builder
        last_header_word = builder.gep(value, [SIZE(OBJECT_HEADER_BYTES - SIZE.width // 8)])
        return builder.load(builder.bitcast(last_header_word, POINTER.as_pointer()))

    def _require_call(self, name: str, *arguments: Any) -> None:
        """Emits a mismatch unless this function of Python's C API returns 1."""
        function_type = ir.FunctionType(C_INT, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self._builder.module, function_type, name)
        self._require_equal(self._builder.call(function, arguments), C_INT(1))

    def _require_equal(self, left: Any, right: Any) -> None:
        builder = self._builder
        matched = builder.append_basic_block()
        builder.cbranch(builder.icmp_unsigned("==", left, right), matched, self._mismatch)
        builder.position_at_end(matched)
