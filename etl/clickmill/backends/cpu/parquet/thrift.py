"""Thrift's compact protocol, as far as Parquet's headers and footer use it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

_TRUE, _FALSE, _I8, _I32, _I64, _BINARY, _LIST, _STRUCT = 1, 2, 3, 5, 6, 8, 9, 12
_SHORT_LIST = 15


class Value(NamedTuple):
    kind: int
    encoded: bytes


FALSE = Value(_FALSE, b"")
"""A boolean field has its value in its header."""


def varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


def i8(number: int) -> Value:
    return Value(_I8, bytes([number]))


def i32(number: int) -> Value:
    """Takes no negative number, so the zigzag encoding is a doubling."""
    return Value(_I32, varint(2 * number))


def i64(number: int) -> Value:
    return Value(_I64, varint(2 * number))


def binary(content: bytes | str) -> Value:
    data = content.encode() if isinstance(content, str) else content
    return Value(_BINARY, varint(len(data)) + data)


def list_of(items: Sequence[Value]) -> Value:
    head = bytes([min(len(items), _SHORT_LIST) << 4 | items[0].kind])
    if len(items) >= _SHORT_LIST:
        head += varint(len(items))
    return Value(_LIST, head + b"".join(item.encoded for item in items))


def struct(fields: dict[int, Value]) -> Value:
    """Field numbers must rise, by at most 15 at a time."""
    encoded, previous = bytearray(), 0
    for number, value in fields.items():
        encoded.append((number - previous) << 4 | value.kind)
        encoded += value.encoded
        previous = number
    return Value(_STRUCT, bytes(encoded) + b"\0")


def read_struct(data: bytes, at: int) -> tuple[dict[int, Any], int]:
    """Its fields but the strings, and where it ends.

    Anything that a page header does not hold raises a ValueError or an IndexError.
    """
    fields: dict[int, Any] = {}
    number = 0
    while head := data[at]:
        number, kind, at = number + (head >> 4), head & 15, at + 1
        if head < 16 or kind not in (_TRUE, _FALSE, _I32, _I64, _BINARY, _STRUCT):
            raise ValueError("no field of a page header")
        if kind == _STRUCT:
            fields[number], at = read_struct(data, at)
        elif kind == _BINARY:
            length, at = read_varint(data, at)
            at += length
        elif kind <= _FALSE:
            fields[number] = kind == _TRUE
        else:
            zigzag, at = read_varint(data, at)
            fields[number] = (zigzag >> 1) ^ -(zigzag & 1)
    return fields, at + 1


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 64, 7):
        byte, at = data[at], at + 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, at
    raise ValueError("an endless number")
