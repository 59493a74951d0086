"""The result that `rollback` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class RollbackResult:
    name: str
    version: int
    path: Path
    withdrawn: tuple[int, ...]
    reused: bool
    seconds: float
