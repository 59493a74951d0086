"""The result that `decompress` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class DecompressResult:
    """The outcome of `decompress`."""

    files: tuple[Path, ...]
    """The files that this call unpacked."""
    folder: Path
    """The workspace's crit_orig/ folder."""
    unpacked_bytes: int
    """The total size of `files`."""
    reused: bool
    """Whether everything was already up to date, so that no work was done."""
    seconds: float
    """The wall time of the job."""
