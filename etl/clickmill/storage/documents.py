"""JSON documents with a format version."""

import hashlib
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from clickmill.errors import WorkspaceError

Document = TypeVar("Document")


class _Versioned(msgspec.Struct):
    format: int


def encode(document: Any) -> bytes:
    return msgspec.json.encode(document, enc_hook=str)


def encode_readably(document: Any) -> bytes:
    return msgspec.json.format(encode(document), indent=1) + b"\n"


def decode(
    data: bytes,
    kind: type[Document],
    *,
    newest: int,
    path: Path,
    remedy: str,
    oldest: int = 1,
    remedy_if_older: str | None = None,
) -> Document:
    """Read and check a document. `remedy` tells the user what to do about a damaged one.

    Format versions from `oldest` to `newest` are read. The error for an older one gives
    `remedy_if_older`, or else `remedy`.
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
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise WorkspaceError(f"{path} is damaged ({error}).\n{remedy}") from None


def read_json(path: Path) -> Any:
    """For a result whose checksum has been checked."""
    return msgspec.json.decode(path.read_bytes())


def digest(*parts: Any) -> str:
    """A short name for everything that a piece of work depends on."""
    return hashlib.sha256(encode(parts)).hexdigest()[:20]
