"""The result that `export` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class ExportResult:
    """The outcome of `export`."""

    rows: int
    """The number of exported rows. For a model, this is the number of its embeddings."""
    days: tuple[str, ...]
    """The names of the exported days."""
    format: str
    """The output format."""
    recipe: str
    """The name of the recipe that the rows were prepared with."""
    folder: Path
    """The output folder."""
    files: tuple[Path, ...]
    """The files of the export."""
    split: str
    """How the rows were split, in the form that --split takes."""
    split_rows: dict[str, int]
    """The number of rows in each set, by its name. It is empty if the rows were not split."""
    shuffle: bool
    """Whether the training rows were shuffled."""
    seed: int
    """The seed of the shuffle, and of a split by shares."""
    synthetic: bool
    """Whether the rows came from `synth`."""
    reused: bool
    """Whether everything was already up to date, so that no work was done."""
    seconds: float
    """The wall time of the job."""
