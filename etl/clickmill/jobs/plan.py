"""What jobs return. `reused` is true where everything was already up to date.

`backend` is where the work ran, and None where there was none. For the GPU backend, `fallbacks`
has a sentence for each way in which the work did not run wholly on a GPU.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class PlannedDay:
    name: str
    rows: int
    parts: int
    work: str


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Estimates for the work that is not done yet."""

    days: tuple[PlannedDay, ...]
    rows: int
    parts: int
    workers: int
    download_bytes: int
    memory_bytes: int
    scratch_bytes: int
    output_bytes: int
    synthetic: bool
