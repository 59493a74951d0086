"""This module describes the columns of a click log, and how the fields of a line map to them.

A field's *role* says which column it holds. The role is either an index into `Schema.features`, or
one of the negative constants below.
"""

from dataclasses import dataclass
from functools import cached_property

from clickmill.log_schema import CATEGORY, ID, LABEL, NUMERIC, WEIGHT, LogSchema

MAX_LINE_BYTES = 1 << 16
"""A line of this many bytes or more is a bad row. That bounds the memory that reading takes."""
FULL_PART_ROWS = 800_000
"""The default size of a part, in rows. It holds a typical published Parquet file whole."""
LOG_STEP_BITS = 20
"""Logarithms are summed as whole multiples of 2^-20, so a sum does not depend on their order."""

LABEL_ROLE = -1
"""The role of the field that holds the label."""
IGNORED_ROLE = -2
"""The role of a field that is skipped, whatever it holds."""
BLANK_ROLE = -3
"""The role of a field that must be empty, such as the one after a trailing separator."""

MISSING_WORDS = b"na", b"nan", b"null", b"\\n", b"n/a", b"<na>", b"none"
"""The words that other tools write for a missing cell, in lower case."""

FLAG_SUFFIX = "_missing"
"""A dense column's name plus this suffix names the output column that flags its missing cells."""
CROSS_PRODUCTS_GROUP = "pairs"
"""A file of counts stores the cross-products under this name."""
MAX_PAIRED_DENSE = 64
"""Correlations cover this many dense columns, since their cost grows with the square."""
MAX_PAIRED_FEATURES = 256
"""For the same reason, only this many features are searched for cells that are missing together."""


@dataclass(frozen=True)
class Column:
    """A column of prepared rows."""

    name: str
    dtype: str
    """The name of its NumPy type."""
    ids: int | None = None
    """The greatest possible id plus one, or None if the column does not hold ids."""
    is_optional: bool = False
    """Whether the column can hold nulls."""
    max_items: int = 0
    """For a column of lists, the most items of a row that a model takes. Otherwise it is 0."""
    is_count: bool = False
    """Whether the column holds counts, which are not normalized."""
    is_carried: bool = False
    """Whether it is an id, a weight, a time or a further label. `dtype` is then Arrow's name."""

    @property
    def is_word(self) -> bool:
        """Returns whether each row has a single number of 32 bits."""
        return not self.is_carried and not self.max_items


@dataclass(frozen=True)
class Schema:
    """The columns of a click log that are counted: a label of 0 or 1, numbers and categories.

    Without `log`, the numbers are 32-bit integers and the categories are 32-bit hashes, as in
    Criteo's logs. Such rows have readers of their own.

    The field names are a stored format, since the manifest and transform.json can hold a schema.
    """

    label: str
    """The name of the first label, which is empty if a user's log has none."""
    dense: tuple[str, ...]
    categorical: tuple[str, ...]
    published_names: tuple[str, ...] = ()
    """The names that the data set's publisher gives to `features`, if they are different."""
    log: LogSchema | None = None
    """The bound schema file, if the rows are a user's own log."""

    @classmethod
    def from_log(cls, log: LogSchema) -> "Schema":
        """Returns the schema of a user's log, in which each part of a time is a category."""
        labels = [column.name for column in log.with_role(LABEL)]
        categorical: list[str] = []
        for column in log.columns:
            categorical += [column.name] if column.role == CATEGORY else column.output_names[1:]
        dense = tuple(column.name for column in log.with_role(NUMERIC))
        return cls(labels[0] if labels else "", dense, tuple(categorical), log=log)

    @cached_property
    def lists(self) -> dict[str, int]:
        """Returns the `max_length` of each column of lists, by name."""
        columns = self.log.columns if self.log else ()
        return {column.name: column.max_length for column in columns if column.list}

    @cached_property
    def scalar_categorical(self) -> tuple[str, ...]:
        """Returns the categorical columns that do not hold lists."""
        return tuple(name for name in self.categorical if name not in self.lists)

    @cached_property
    def shared_vocabularies(self) -> dict[str, str]:
        """Returns, for each column that uses the vocabulary of another, the name of that other."""
        columns = self.log.columns if self.log else ()
        return {
            column.name: column.vocabulary
            for column in columns
            if column.vocabulary not in ("", column.name)
        }

    @cached_property
    def ids(self) -> tuple[str, ...]:
        """Returns the names of the id columns, which are carried through to every output."""
        return tuple(column.name for column in self.log.with_role(ID)) if self.log else ()

    @cached_property
    def weight(self) -> str | None:
        """Returns the name of the column of weights, if there is one."""
        columns = self.log.with_role(WEIGHT) if self.log else []
        return columns[0].name if columns else None

    @cached_property
    def output_order(self) -> tuple[str, ...]:
        """Returns the prepared columns in order, without any that a recipe adds after them."""
        if self.log is None:
            return self.fields(labelled=True)
        return tuple(name for column in self.log.columns for name in column.output_names)

    @property
    def paired_dense(self) -> tuple[str, ...]:
        """Returns the dense columns whose cross-products are summed."""
        return self.dense[:MAX_PAIRED_DENSE]

    @property
    def paired_features(self) -> tuple[str, ...]:
        """Returns the features whose missing cells are counted in pairs."""
        return self.features[:MAX_PAIRED_FEATURES]

    def has_texts(self, column: str) -> bool:
        """Returns whether a feature's counts keep a text beside each key."""
        return self.log is not None and column not in self.dense

    def vocabulary_of(self, column: str) -> str:
        """Returns the column after which this one's vocabulary is named, which may be itself."""
        return self.shared_vocabularies.get(column, column)

    @cached_property
    def features(self) -> tuple[str, ...]:
        """Returns the dense columns and then the categorical ones, in the order of their roles."""
        return self.dense + self.categorical

    @property
    def width(self) -> int:
        """Returns the number of columns, including the label."""
        return len(self.features) + 1

    @property
    def label_column(self) -> Column:
        """Returns the label as it is stored in prepared rows."""
        return Column(self.label, "int32")

    def role_name(self, role: int) -> str:
        """Returns the name of the label or of the feature that has this role."""
        return self.label if role == LABEL_ROLE else self.features[role]

    def is_dense(self, role: int) -> bool:
        """Returns whether the role is that of a column of integers."""
        return 0 <= role < len(self.dense)

    def is_categorical(self, role: int) -> bool:
        """Returns whether the role is that of a column of hashes."""
        return role >= len(self.dense)

    def fields(self, *, labelled: bool) -> tuple[str, ...]:
        """Returns the names of a row's fields, in the order of a file without a header."""
        return (self.label, *self.features) if labelled else self.features

    def row_bytes(self, bytes_per_cell: float) -> int:
        """Returns the estimated size of a row, given the average size of one of its cells."""
        return max(1, round(bytes_per_cell * self.width))

    def describe_features(self) -> str:
        """Returns the features for use in a message, such as "I1 to I13 and C1 to C26"."""
        groups = (names for names in (self.dense, self.categorical) if names)
        return " and ".join(map(describe_columns, groups))


def describe_columns(names: tuple[str, ...]) -> str:
    """Returns numbered columns as "x1 to x9", and any others as a list."""
    stem = names[0].removesuffix("1")
    numbered = tuple(f"{stem}{number}" for number in range(1, len(names) + 1))
    if len(names) > 1 and names == numbered:
        return f"{names[0]} to {names[-1]}"
    return ", ".join(names)


@dataclass(frozen=True)
class LineRules:
    """The settings with which a parser turns a line of text into a row."""

    separator: bytes
    roles: tuple[int, ...]
    """The role of each field, in the order of the line."""
    short_hashes: bool = False
    """Whether hashes may lack their leading zeros."""
    pad_short_rows: bool = False
    """Whether a line with too few fields is padded with missing cells, instead of rejected."""

    @property
    def labelled(self) -> bool:
        """Returns whether one of the fields holds the label."""
        return LABEL_ROLE in self.roles
