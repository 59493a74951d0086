"""Turns --exclude into the prepared columns that a model leaves out."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from clickmill.errors import UsageError
from clickmill.schema import FLAG_SUFFIX
from clickmill.transform.metadata import TransformMetadata
from clickmill.units import format_names


def excluded_columns(transform: TransformMetadata, names: Sequence[str]) -> tuple[str, ...]:
    """Returns the columns that these names or patterns stand for, in the transform's order.

    A feature takes its missing flag and its added encodings with it, and a time takes its parts.
    """
    outputs = _outputs_by_name(transform)
    excluded: set[str] = set()
    for name in names:
        matches = [name] if name in outputs else []
        matches = matches or [each for each in outputs if each.lower() == name.lower()]
        matches = matches or [each for each in outputs if fnmatchcase(each.lower(), name.lower())]
        if not matches:
            raise UsageError(
                f'--exclude names "{name}", which is not a feature.\n'
                f"The features are {transform.schema.describe_features()}."
            )
        excluded.update(output for match in matches for output in outputs[match])
    columns = [column.name for column in transform.columns]
    if excluded.issuperset(columns):
        raise UsageError(f"--exclude {format_names(names)} leaves no feature. Exclude fewer.")
    return tuple(name for name in columns if name in excluded)


def _outputs_by_name(transform: TransformMetadata) -> dict[str, list[str]]:
    """Returns each name that can be excluded, with the columns that come from it alone."""
    outputs = {column.name: [column.name] for column in transform.columns}
    for name in transform.rules.flagged_columns:
        outputs[name].append(name + FLAG_SUFFIX)
    for name, additions in transform.rules.additions.items():
        outputs[name] += [f"{name}_{kind}" for kind in additions.add]
    for column in transform.schema.log.columns if transform.schema.log else ():
        if column.parts:
            parts = map(column.part_name, column.parts)
            outputs[column.name] = [output for part in parts for output in outputs[part]]
    return outputs
