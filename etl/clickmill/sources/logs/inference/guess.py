"""Defines what inference concludes about one column."""

import re
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Guess:
    """A column's entry in the schema, and the reason for it."""

    entry: dict[str, Any]
    """The keys and values of the entry. The first key is `role`."""
    evidence: str
    """One or more sentences for the comment above the entry."""
    is_left_out: bool = False
    """Whether the entry is written as a comment, so that the column is ignored."""
    needs_attention: bool = False
    """Whether the user is also warned with the evidence."""
    is_ambiguous: bool = False
    """Whether another reading is just as likely, so that the user has to choose."""
    file_settings: dict[str, Any] = field(default_factory=dict)
    """The keys that this column needs under [file]."""


def name_words(name: str) -> list[str]:
    """Returns the words of a name such as "userId_2" in lower case."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def word_set(text: str) -> frozenset[str]:
    """Returns the words of a text, to compare with the result of `name_words`."""
    return frozenset(text.split())
