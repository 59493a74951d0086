"""Refuses an export whose rows do not fit the format, or whose folder holds an input."""

import os
from pathlib import Path

from clickmill.errors import DataError, UsageError
from clickmill.jobs.export.formats import FORMATS
from clickmill.jobs.export.options import ExportSettings
from clickmill.jobs.session import Session
from clickmill.prepared.table import PreparedRows
from clickmill.transform.metadata import TransformMetadata
from clickmill.transform.recipe import built_in_recipe


def check_rows_fit_format(prepared: PreparedRows, settings: ExportSettings) -> None:
    """Raises an error if the format cannot take these rows, or cannot take --shards."""
    name = settings.format
    export_format = FORMATS[name]
    if settings.shards and not export_format.takes_shards:
        raise UsageError(f"The format {name} has a fixed set of files. Leave out --shards.")
    if export_format.has_fixed_layout and prepared.fit.segments:
        raise DataError(
            f"The format {name} has a fixed layout, with no place for the column of --segments.\n"
            "Export parquet, merlin or csv instead."
        )
    if export_format.has_fixed_layout and (prepared.fit.schema.log or prepared.fit.rules.additions):
        raise DataError(
            f"The format {name} has a fixed layout for Criteo's columns, and these rows have "
            "others.\nExport parquet, merlin or csv instead."
        )
    _check_recipe(prepared.fit, name)
    if export_format.needs_labels and not prepared.has_labels:
        raise DataError(
            f"The format {name} needs the column {prepared.fit.schema.label}, and the prepared "
            "days do not have it.\nPrepare days with labels, or export parquet or csv."
        )


def check_holds_no_input(session: Session, out: Path) -> None:
    """Raises an error if the output folder holds a raw day or the transform of this workspace.

    That happens when an earlier export was named as INPUT, or its transform with --transform.
    """
    request = session.workspace.manifest.request
    inputs = [file for day in request.days.values() for file in day.files if "://" not in file]
    if transform := request.options.get("prepare", {}).get("transform"):
        inputs.append(transform)

    real_out = Path(os.path.realpath(out))
    for name in inputs:
        path = session.layout.root / name
        if Path(os.path.realpath(path)).is_relative_to(real_out) and path.exists():
            raise UsageError(
                f"Will not export to {out}: it holds {path}, which is an input of this workspace.\n"
                "Name another folder with --out."
            )


def _check_recipe(fit: TransformMetadata, format_name: str) -> None:
    export_format = FORMATS[format_name]
    recipe = export_format.recipe
    if recipe is None:
        return
    # A uint32 column holds raw hashes instead of ids.
    is_usable = not any(column.is_optional or column.dtype == "uint32" for column in fit.columns)
    requirement = "gives ids and no nulls"
    if export_format.needs_recipe_dense:
        requirement = "has the same [dense] section"
        if fit.rules.dense != built_in_recipe(recipe, fit.schema).rules.dense:
            is_usable = False
    if not is_usable:
        raise DataError(
            f"The format {format_name} needs the recipe {recipe}, or another that {requirement}, "
            f"but the rows were prepared with {fit.recipe}.\n"
            f"Run `clickmill prepare --recipe {recipe}` first."
        )
