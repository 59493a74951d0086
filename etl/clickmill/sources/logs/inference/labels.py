"""Works out from a label's values which of them count as 1."""

from collections import Counter

import numpy as np

from clickmill.errors import DataError
from clickmill.sources.logs import numbers
from clickmill.sources.logs.inference.guess import Guess
from clickmill.sources.logs.value_kinds import SampledValues
from clickmill.sources.problems import quote_value

MAX_SHOWN_VALUES = 5
MAX_LISTED_VALUES = 20
MIN_BINARY_SHARE = 0.999
"""A label is 0 or 1 if this share of its cells say so. The other cells are then bad."""


def guess_label(values: SampledValues, source: str) -> Guess:
    """Returns the entry of a label, or raises a DataError if the sample has no value of it."""
    name = values.cells.name
    if not values.row_count:
        raise DataError(f"{source} has no value in the column {name}.\nName another with --label.")
    words = "|".join([*numbers.TRUE_WORDS, *numbers.FALSE_WORDS])
    if values.share_matching(rf"(?i)^([01](\.0+)?|{words})$") >= MIN_BINARY_SHARE:
        share = values.share_matching(rf"(?i)^(1(\.0+)?|{'|'.join(numbers.TRUE_WORDS)})$")
        return Guess({"role": "label"}, f"It is 1 in {share:.1%} of the rows.")
    if values.number_share == 1:
        return _guess_threshold(values)

    rows_by_text = Counter[str]()
    for text, rows in zip(values.texts.to_pylist(), values.rows.tolist(), strict=True):
        if rows:
            rows_by_text[text] += rows
    rows_by_class = Counter[str]()
    for text, rows in rows_by_text.items():
        rows_by_class[_class_of(text)] += rows
    rarest = min(rows_by_class, key=lambda name: (rows_by_class[name], name))
    positive = sorted(text for text in rows_by_text if _class_of(text) == rarest)
    if len(rows_by_class) == 2:
        entry = {
            "role": "label",
            "positive": positive,
            "negative": sorted(rows_by_text.keys() - positive),
        }
        share = rows_by_class[rarest] / values.row_count
        return Guess(
            entry, f"It has two classes. The rarer one, with {share:.1%} of the rows, is 1."
        )
    shown = ", ".join(quote_value(text) for text, _ in rows_by_text.most_common(MAX_SHOWN_VALUES))
    return Guess(
        {"role": "label", "positive": positive[:MAX_LISTED_VALUES]},
        f"Its values do not fall into two classes: the most common are {shown}. Say which count "
        "as 1 with the key `positive`.",
        is_ambiguous=True,
    )


def _class_of(text: str) -> str:
    """Returns what different spellings of one class share, as "Yes" and "yes." do."""
    return text.casefold().rstrip(".")


def _guess_threshold(values: SampledValues) -> Guess:
    all_numbers = numbers.to_numbers(values.cells, values.settings)
    is_present = (values.rows > 0) & ~np.isnan(all_numbers)
    distinct = np.unique(all_numbers[is_present]).tolist()
    if set(distinct) <= {-1, 1}:
        entry = {"role": "label", "positive": ["1"], "negative": ["-1"]}
        return Guess(
            entry, f"It is 1 in {values.share(all_numbers == 1):.1%} of the rows, or else -1."
        )
    low, high = distinct[0], distinct[-1]
    if len(distinct) == 2:
        share = values.share(all_numbers == high)
        evidence = (
            f"It is {low:g} or {high:g}. The higher value, with {share:.1%} of the rows, is 1."
        )
        return Guess({"role": "label", "above": low}, evidence)
    threshold = 0.0 if low == 0 and values.share(all_numbers == 0) > 0.5 else (low + high) / 2
    return Guess(
        {"role": "label", "above": threshold},
        f"It has {len(distinct):,} different numbers from {low:g} to {high:g}, and a label is 0 or "
        "1. Say from where on it counts as 1 with the key `above`.",
        is_ambiguous=True,
    )
