"""Infers a schema from a log's first rows, and writes it as TOML with the evidence in comments."""

import json
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from clickmill.errors import DataError
from clickmill.log_schema import MAX_COLUMNS, FileSettings, LogColumn
from clickmill.sources.file_format import RawFile
from clickmill.sources.logs import numbers
from clickmill.sources.logs.categories import is_list
from clickmill.sources.logs.formats.base import match_columns
from clickmill.sources.logs.formats.delimited import DelimitedFile
from clickmill.sources.logs.inference.columns import guess_column
from clickmill.sources.logs.inference.guess import Guess
from clickmill.sources.logs.inference.labels import guess_label
from clickmill.sources.logs.inference.leaks import describe_leak
from clickmill.sources.logs.rows import FEATURE_ROLES
from clickmill.sources.logs.sampling import Sample, read_sample
from clickmill.sources.logs.value_kinds import SampledValues
from clickmill.units import format_count, format_names

SAMPLE_ROWS = 100_000
COMMENT_WIDTH = 100


@dataclass(frozen=True)
class InferredSchema:
    """A schema that was inferred, and what the user should know about it."""

    text: str
    labels: list[str]
    warnings: list[str]
    """A sentence for each column that was left out although the user may expect it."""
    ambiguities: list[str]
    """A sentence for each reading that the rows do not settle, with the key that does."""


def infer_schema(files: Sequence[RawFile], labels: Sequence[str]) -> InferredSchema:
    """Returns the likeliest schema. A label is a column's name, or its number from 1 on."""
    sample = read_sample(files, FileSettings(), None, labels, SAMPLE_ROWS)
    if len(sample.columns) > MAX_COLUMNS:
        raise DataError(
            f"{sample.source} has {len(sample.columns):,} columns, and the limit is "
            f"{MAX_COLUMNS:,}.\nWrite a schema that lists the ones that you need."
        )
    if not sample.row_count:
        raise DataError(
            f"None of the first rows of {sample.source} can be read.\nCheck that it is a log in "
            "CSV, JSON lines or Parquet."
        )
    first_file = sample.files[0]
    settings: dict[str, Any] = {}
    if isinstance(first_file, DelimitedFile) and not first_file.has_header:
        settings = {"separator": first_file.rules.separator.decode(), "names": first_file.columns}
    label_names = [_find_label(label, sample) for label in labels]

    guesses = {}
    for name in sample.columns:
        if name in label_names:
            guesses[name] = _guess_label(sample, name)
        else:
            guesses[name] = guess_column(sample, name, FileSettings(), is_named=not settings)
    _reconcile_decimal_marks(guesses, settings)
    _avoid_name_clashes(guesses)
    if label_names and not guesses[label_names[0]].is_ambiguous:
        _leave_out_leaks(guesses, sample, label_names[0])
    # The first label in a schema is the one that counts, so the labels take the order given.
    remaining_labels = iter(dict.fromkeys(label_names))
    order = [next(remaining_labels) if name in label_names else name for name in guesses]
    guesses = {name: guesses[name] for name in order}

    sentences = {name: f"Column {name}: {guess.evidence}" for name, guess in guesses.items()}
    return InferredSchema(
        text=_write_schema(sample, settings, guesses),
        labels=label_names,
        warnings=[
            f"{sentences[name]} It is left out."
            for name, guess in guesses.items()
            if guess.needs_attention
        ],
        ambiguities=[sentences[name] for name, guess in guesses.items() if guess.is_ambiguous],
    )


def _find_label(label: str, sample: Sample) -> str:
    names = list(sample.columns)
    if match := match_columns([label], names, sample.source):
        return match[label]
    if label.isdecimal() and 1 <= int(label) <= len(names):
        return names[int(label) - 1]
    raise DataError(
        f'{sample.source} has no column "{label}". Its columns are {format_names(names)}.\n'
        "Give --label one of them, or its number. `clickmill schema` lists them all."
    )


def _guess_label(sample: Sample, name: str) -> Guess:
    if is_list(sample.columns[name].type):
        raise DataError(
            f"The column {name} of {sample.source} holds lists, and a label is 0 or 1.\nDerive one "
            'in a schema, as with clicked = { role = "label", sql = "len(items) > 0" }.'
        )
    return guess_label(SampledValues(sample.cells(name), FileSettings()), sample.source)


def _reconcile_decimal_marks(guesses: dict[str, Guess], settings: dict[str, Any]) -> None:
    """Sets the file's decimal mark if its columns agree on one, which settles the unclear ones."""
    marks = {guess.file_settings.get("decimal") for guess in guesses.values()} - {None}
    if len(marks) == 1:
        settings["decimal"] = marks.pop()
        for name, guess in guesses.items():
            if guess.is_ambiguous and guess.entry["role"] == "numeric":
                evidence = "Its numbers have commas, which are read as in the other columns."
                guesses[name] = Guess(guess.entry, evidence)


def _avoid_name_clashes(guesses: dict[str, Guess]) -> None:
    """Leaves out the columns and the parts of times whose names are taken."""
    names = {name.casefold() for name in guesses}
    taken = {name.casefold() for name, guess in guesses.items() if guess.entry["role"] == "label"}
    for name, guess in guesses.items():
        role = guess.entry["role"]
        if (role != "label" and name.casefold() in taken) or (role, name) == ("id", "score"):
            evidence = "Another column, or the output of `predict`, has its name. Rename it."
            guesses[name] = Guess(guess.entry, evidence, is_left_out=True, needs_attention=True)
        taken.add(name.casefold())
        if parts := guess.entry.get("parts"):
            guess.entry["parts"] = [
                part for part in parts if f"{name}_{part}".casefold() not in names
            ]


def _leave_out_leaks(guesses: dict[str, Guess], sample: Sample, label: str) -> None:
    """Leaves out the features that give the label away, unless no feature would remain."""
    cells = sample.cells(label)
    definition = msgspec.convert(guesses[label].entry | {"name": label}, LogColumn)
    labels = numbers.to_labels(cells, definition, FileSettings())
    is_labelled = ~cells.bad_rows.is_bad
    features = [
        name
        for name, guess in guesses.items()
        if guess.entry["role"] in FEATURE_ROLES and not guess.is_left_out
    ]
    leaks = {}
    for name in features:
        if is_list(sample.columns[name].type):
            continue
        cells = sample.cells(name)
        row_numbers = None
        if guesses[name].entry["role"] == "numeric":
            values = numbers.to_numbers(cells, FileSettings())
            row_numbers = np.append(np.nan, values)[cells.indices][is_labelled]
        if leak := describe_leak(cells.indices[is_labelled], row_numbers, labels[is_labelled]):
            leaks[name] = leak
    for name, leak in leaks.items():
        is_left_out = len(leaks) < len(features)
        guesses[name] = replace(
            guesses[name],
            evidence=f"It gives the label away: {leak}. Such a leak is usually known only after "
            "the click. Use the column only if it is known before.",
            is_left_out=is_left_out,
            needs_attention=is_left_out,
        )


def _write_schema(sample: Sample, settings: dict[str, Any], guesses: dict[str, Guess]) -> str:
    rows = format_count(sample.row_count, "row")
    files = format_count(len(sample.files), "file")
    lines = _comment(f"This schema was inferred from the first {rows} of {files}.")
    lines += _comment("Edit it where a guess is wrong, and name it with --schema.")
    lines.append("format = 1")
    if settings:
        lines += ["", "[file]"]
        if "names" in settings:
            lines += _comment("The file has no header. Rename its columns both here and below.")
        lines += [f"{key} = {_toml_value(value)}" for key, value in settings.items()]
    lines += ["", "[columns]"]
    for name, guess in guesses.items():
        lines += _comment(guess.evidence)
        keys = ", ".join(f"{key} = {_toml_value(value)}" for key, value in guess.entry.items())
        key = name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _toml_value(name)
        lines.append(f"{'# ' if guess.is_left_out else ''}{key} = {{ {keys} }}")
    return "\n".join(lines) + "\n"


def _comment(text: str) -> list[str]:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.wrap(printable, COMMENT_WIDTH, initial_indent="# ", subsequent_indent="# ")


def _toml_value(value: Any) -> str:
    """Writes a string, number, boolean or list. JSON spells them as TOML does, apart from DEL."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
