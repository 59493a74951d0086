"""The result that `infer_schema` returns."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class SchemaResult:
    """A schema that was inferred from a log."""

    text: str
    """The schema as TOML, with the evidence for each guess in a comment."""
    ambiguities: tuple[str, ...]
    """A message for each reading that the rows do not settle. It names the key that does."""
    warnings: tuple[str, ...]
    """A message for each column that was left out, such as one that gives the label away."""
