"""Encodes and decodes versioned JSON documents, and derives cache keys from JSON."""

import hashlib
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from clickmill.errors import WorkspaceError

Document = TypeVar("Document")

DIGEST_LENGTH = 20
"""The number of hex digits in a cache key."""


class _Versioned(msgspec.Struct):
    format: int


def encode(document: Any) -> bytes:
    """Returns compact JSON. A value that JSON has no type for, such as a path, becomes a string."""
    return msgspec.json.encode(document, enc_hook=str)


def encode_indented(document: Any) -> bytes:
    """Returns indented JSON with a final newline, for a file that people may read."""
    return msgspec.json.format(encode(document), indent=1) + b"\n"


def decode(
    data: bytes,
    document_type: type[Document],
    *,
    newest: int,
    path: Path,
    remedy: str,
    oldest: int = 1,
    remedy_if_older: str | None = None,
) -> Document:
    """Decodes and validates a document whose `format` field is from `oldest` to `newest`.

    Anything else raises a WorkspaceError that names `path`. `remedy` tells the user what to do
    about a damaged document, and also about one that is too old unless `remedy_if_older` is given.
    """
    try:
        version = msgspec.json.decode(data, type=_Versioned).format
        if version > newest:
            raise WorkspaceError(
                f"{path} has format version {version}, and this clickmill reads up to version "
                f"{newest}.\nUpgrade clickmill."
            )
        if version < oldest:
            raise WorkspaceError(
                f"{path} has format version {version}, and the oldest that this clickmill reads "
                f"is version {oldest}.\n{remedy_if_older or remedy}"
            )
        return msgspec.json.decode(data, type=document_type)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise WorkspaceError(f"{path} is damaged ({error}).\n{remedy}") from None


def read_json(path: Path) -> Any:
    """Reads a JSON file without validating it. Use it only after verifying the file's checksum."""
    return msgspec.json.decode(path.read_bytes())


def digest(*dependencies: Any) -> str:
    """Returns a cache key: a short hash of everything that a result depends on.

    The hash is of the arguments' JSON, which includes the field names of dataclasses and structs.
    Renaming or adding such a field changes the key, and so invalidates stored results.
    """
    return hashlib.sha256(encode(dependencies)).hexdigest()[:DIGEST_LENGTH]
