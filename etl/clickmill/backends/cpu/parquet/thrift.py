"""This module implements as much of Thrift's compact protocol as Parquet's metadata needs.

A struct is a series of fields, ended by a zero byte. Each field starts with one byte: its high
nibble is the difference from the previous field's id, and its low nibble is the type. Integers are
zigzag encoded (0, -1, 1, -2 become 0, 1, 2, 3), and then written as varints.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple


class TypeId:
    """These are the compact protocol's type ids."""

    TRUE = 1
    FALSE = 2
    I8 = 3
    I32 = 5
    I64 = 6
    BINARY = 8
    LIST = 9
    STRUCT = 12


_PAGE_HEADER_TYPES = TypeId.TRUE, TypeId.FALSE, TypeId.I32, TypeId.I64, TypeId.BINARY, TypeId.STRUCT

TYPE_BITS = 4
TYPE_MASK = 0x0F
_LONG_LIST = 15
"""A list of this many items or more has its length in a varint, and not in its first byte."""

# A varint holds seven bits in each byte, lowest first. The high bit says that more bytes follow.
VARINT_BITS = 7
VARINT_MASK = 0x7F
VARINT_MORE = 0x80


class Value(NamedTuple):
    """An encoded value, with the type id that a field or a list must announce it by."""

    type_id: int
    encoded: bytes


FALSE = Value(TypeId.FALSE, b"")
"""A boolean field has no bytes of its own. Its type id is its value."""


def varint(number: int) -> bytes:
    """Encodes a non-negative integer in as few bytes as it needs."""
    encoded = bytearray()
    while number >= VARINT_MORE:
        encoded.append(number & VARINT_MASK | VARINT_MORE)
        number >>= VARINT_BITS
    return bytes([*encoded, number])


def i8(number: int) -> Value:
    """Encodes a non-negative 8-bit integer, which is stored as a plain byte."""
    return Value(TypeId.I8, bytes([number]))


def i32(number: int) -> Value:
    """Encodes a non-negative 32-bit integer. Its zigzag form is simply its double."""
    return Value(TypeId.I32, varint(2 * number))


def i64(number: int) -> Value:
    """Encodes a non-negative 64-bit integer."""
    return Value(TypeId.I64, varint(2 * number))


def binary(content: bytes | str) -> Value:
    """Encodes bytes, or a string as UTF-8."""
    data = content.encode() if isinstance(content, str) else content
    return Value(TypeId.BINARY, varint(len(data)) + data)


def list_of(items: Sequence[Value]) -> Value:
    """Encodes a list. It must have at least one item, and all items must have the same type."""
    header = bytes([min(len(items), _LONG_LIST) << TYPE_BITS | items[0].type_id])
    if len(items) >= _LONG_LIST:
        header += varint(len(items))
    return Value(TypeId.LIST, header + b"".join(item.encoded for item in items))


def struct(fields: dict[int, Value]) -> Value:
    """Encodes a struct from its fields by id. The ids must ascend, by at most 15 at a time."""
    encoded = bytearray()
    previous_id = 0
    for field_id, value in fields.items():
        encoded.append((field_id - previous_id) << TYPE_BITS | value.type_id)
        encoded += value.encoded
        previous_id = field_id
    return Value(TypeId.STRUCT, bytes(encoded) + b"\0")


def read_struct(data: bytes, position: int) -> tuple[dict[int, Any], int]:
    """Decodes a page header, and returns its fields by id and the position after it.

    Binary fields are skipped. Anything that a page header cannot hold raises a ValueError, and
    truncated data raises an IndexError.
    """
    fields: dict[int, Any] = {}
    field_id = 0
    while header := data[position]:
        position += 1
        id_delta = header >> TYPE_BITS
        type_id = header & TYPE_MASK
        if id_delta == 0 or type_id not in _PAGE_HEADER_TYPES:
            raise ValueError("This is not a field of a Parquet page header.")
        field_id += id_delta
        if type_id == TypeId.STRUCT:
            fields[field_id], position = read_struct(data, position)
        elif type_id == TypeId.BINARY:
            length, position = read_varint(data, position)
            position += length
        elif type_id in (TypeId.TRUE, TypeId.FALSE):
            fields[field_id] = type_id == TypeId.TRUE
        else:
            zigzag, position = read_varint(data, position)
            fields[field_id] = (zigzag >> 1) ^ -(zigzag & 1)
    return fields, position + 1


def read_varint(data: bytes, position: int) -> tuple[int, int]:
    """Decodes a varint, and returns its value and the position after it."""
    number = 0
    for shift in range(0, 64, VARINT_BITS):
        byte = data[position]
        position += 1
        number |= (byte & VARINT_MASK) << shift
        if byte < VARINT_MORE:
            return number, position
    raise ValueError("A varint is longer than 64 bits.")


def as_integer(value: Value) -> int:
    """Decodes a non-negative 32-bit or 64-bit integer."""
    zigzag, _ = read_varint(value.encoded, 0)
    return zigzag >> 1


def split_struct(value: Value) -> dict[int, Value]:
    """Returns the fields of a struct by id, each still encoded. The data must be valid."""
    fields, _ = _split_fields(value.encoded, 0)
    return fields


def split_list(value: Value) -> list[Value]:
    """Returns the items of a list, each still encoded. The data must be valid."""
    items, _ = _split_items(value.encoded, 0)
    return items


def _split_fields(data: bytes, position: int) -> tuple[dict[int, Value], int]:
    fields = {}
    field_id = 0
    while header := data[position]:
        assert header >> TYPE_BITS, "No field id of a Parquet footer is 16 above the one before."
        field_id += header >> TYPE_BITS
        start = position + 1
        position = _value_end(data, start, header & TYPE_MASK)
        fields[field_id] = Value(header & TYPE_MASK, data[start:position])
    return fields, position + 1


def _split_items(data: bytes, position: int) -> tuple[list[Value], int]:
    count, type_id = data[position] >> TYPE_BITS, data[position] & TYPE_MASK
    position += 1
    if count == _LONG_LIST:
        count, position = read_varint(data, position)
    items = []
    for _ in range(count):
        start = position
        position = _value_end(data, start, type_id)
        items.append(Value(type_id, data[start:position]))
    return items, position


def _value_end(data: bytes, position: int, type_id: int) -> int:
    """Returns the position after a value. Footers have no maps, floats or lists of booleans."""
    if type_id in (TypeId.TRUE, TypeId.FALSE):
        return position
    if type_id == TypeId.I8:
        return position + 1
    if type_id == TypeId.STRUCT:
        return _split_fields(data, position)[1]
    if type_id == TypeId.LIST:
        return _split_items(data, position)[1]
    number, position = read_varint(data, position)
    return position + number if type_id == TypeId.BINARY else position
