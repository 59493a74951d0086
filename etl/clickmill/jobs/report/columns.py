"""Describes the columns for the page, with what a reader needs to know about their schema."""

from typing import Any

from clickmill.schema import Schema


def describe_columns(stats: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns each column's entry in stats.json, with its name, its kind and its filled cells.

    This is a list, since a JavaScript object would put names that are numbers first.
    """
    columns = []
    for name, column in stats["columns"].items():
        kind = "numeric" if "quantiles" in column else "list" if "items" in column else "category"
        filled = column["items"] if kind == "list" else stats["rows"] - column["nulls"]
        columns.append(column | {"name": name, "kind": kind, "filled": filled})
    return columns


def describe_schema(schema: Schema) -> dict[str, Any]:
    """Returns the facts about the schema that limit what the page's figures mean."""
    return {
        "is_own": schema.log is not None,
        "label": schema.label,
        "weight": schema.weight,
        "where": schema.log.where if schema.log else "",
        "shared_vocabularies": list(schema.shared_vocabularies),
        "paired_features": len(schema.paired_features),
    }
