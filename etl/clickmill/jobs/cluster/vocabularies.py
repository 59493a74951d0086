"""Finds which raw values the ids of a prepared category column stand for."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from clickmill.sources.parquet.files import open_parquet
from clickmill.transform.metadata import TransformMetadata

BATCH_ENTRIES = 1024
ZERO_HASH = "00000000"


@dataclass(frozen=True)
class CategoryIds:
    """The ids of one column that stand for exactly one raw value, or for the missing cell."""

    transform: TransformMetadata
    folder: Path
    column: str

    @property
    def missing_id(self) -> int | None:
        """Returns the id that only missing cells have, or None if there is no such id."""
        rules = self.transform.rules.categorical[self.column]
        if not isinstance(rules.missing, int) or not (rules.has_vocabulary or rules.modulus):
            return None
        return None if rules.has_vocabulary and rules.missing == rules.rare else rules.missing

    @property
    def has_values(self) -> bool:
        """Returns whether ids stand for raw values, which they do not after a modulus."""
        rules = self.transform.rules.categorical[self.column]
        return rules.has_vocabulary and not rules.modulus

    def first_values(self, count: int) -> dict[int, str]:
        """Returns the first values by id. With the default recipe, these are the commonest."""
        return dict(entry for entry, _ in zip(self._entries(count), range(count), strict=False))

    def values_of(self, ids: Collection[int]) -> dict[int, str]:
        """Returns the value of each of these ids that has one."""
        values = {}
        last_id = max(ids, default=0)
        for id_, value in self._entries(BATCH_ENTRIES):
            if id_ > last_id:
                break
            if id_ in ids:
                values[id_] = value
        return values

    def ids_of(self, values: Collection[str]) -> dict[str, int]:
        """Returns the id of each of these values that has one."""
        wanted = set(values)
        ids: dict[str, int] = {}
        for id_, value in self._entries(BATCH_ENTRIES) if wanted else ():
            if value in wanted:
                ids[value] = id_
                if len(ids) == len(wanted):
                    break
        return ids

    def _entries(self, batch_entries: int) -> Iterator[tuple[int, str]]:
        """Yields the ids in ascending order, without any that rare or missing cells share."""
        if not self.has_values:
            return
        rules = self.transform.rules.categorical[self.column]
        with open_parquet(self.folder / self.transform.vocabulary_files(self.column).table) as file:
            for batch in file.iter_batches(
                batch_entries, columns=["id", "value"], use_threads=False
            ):
                for id_, value in zip(
                    batch["id"].to_pylist(), batch["value"].to_pylist(), strict=True
                ):
                    if id_ != rules.rare and (rules.missing, value) != ("zero", ZERO_HASH):
                        yield id_, value
