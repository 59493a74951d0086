"""The result that `decompress` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class DecompressResult:
    files: tuple[Path, ...]
    folder: Path
    unpacked_bytes: int
    reused: bool
    seconds: float
