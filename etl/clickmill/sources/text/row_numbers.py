"""Decides whether the first field of a very short file is a label or a row index.

Without a header, a few rows with an index look like labelled rows, some of which may be bad. The
job's other files settle the question where they can.
"""

from collections.abc import Mapping

from clickmill.errors import DataError
from clickmill.schema import IGNORED_ROLE, Schema
from clickmill.sources.text.dialects import Dialect
from clickmill.sources.text.headers import header_advice


def refuse_guessed_labels(dialects: Mapping[str, Dialect], schema: Schema) -> None:
    """Raises a DataError for a file whose labels may be a row index. The keys name the files."""
    clear = {file: dialect for file, dialect in dialects.items() if not dialect.label_may_be_index}
    indexed_file_by_separator = {
        dialect.rules.separator: file
        for file, dialect in clear.items()
        if dialect.rules.roles[0] == IGNORED_ROLE
    }
    clear_layouts = {(dialect.rules.separator, dialect.rules.roles) for dialect in clear.values()}
    for file, dialect in dialects.items():
        if file in clear:
            continue
        rules = dialect.rules
        if indexed_file := indexed_file_by_separator.get(rules.separator):
            raise _too_few_rows_error(file, f", as in {indexed_file}", schema)
        if not dialect.is_as_published and (rules.separator, rules.roles) not in clear_layouts:
            raise _too_few_rows_error(file, "", schema)


def _too_few_rows_error(file: str, evidence: str, schema: Schema) -> DataError:
    return DataError(
        f"{file} has too few rows to tell whether its first field is a label or an index"
        f"{evidence}.\n{header_advice(schema)}"
    )
