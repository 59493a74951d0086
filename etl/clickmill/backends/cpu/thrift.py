"""Thrift's compact protocol, as far as Parquet's headers and footer use it."""

from collections.abc import Sequence
from typing import NamedTuple

_I32, _I64, _BINARY, _LIST, _STRUCT = 5, 6, 8, 9, 12
_SHORT_LIST = 15


class Value(NamedTuple):
    kind: int
    encoded: bytes


def varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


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
