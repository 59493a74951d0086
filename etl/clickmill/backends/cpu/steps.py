"""This module has the CPU's versions of those `Backend` methods that need no file of their own."""

from collections.abc import Callable, Generator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from clickmill.arrays import Block, Codes
from clickmill.backends import text
from clickmill.backends.cpu.text.parser import HostLineParser
from clickmill.backends.steps import Position, RejectedLine
from clickmill.schema import LineRules, Schema


def task_context() -> nullcontext[None]:
    """Returns a context that does nothing, since a CPU task needs no setup."""
    return nullcontext()


def end_job() -> list[str]:
    """Returns no fallback messages. The CPU keeps nothing for a job, and never falls back."""
    return []


def read_text(
    stream: Any,
    schema: Schema,
    rules: LineRules,
    part_rows: int,
    position: Position,
    is_cut_short: Callable[[bytes], bool],
) -> Generator[Block | RejectedLine, None, None]:
    """Parses a stream of text, and yields its blocks and its bad lines."""
    parser = HostLineParser(schema, rules, part_rows)
    return text.read_text(stream, parser, part_rows, position, is_cut_short)


def from_host(block: Block) -> Block:
    """Returns the block unchanged, since it is already in host memory."""
    return block


def cache_codes(name: Path, codes: Sequence[Codes]) -> bool:
    """Declines to keep the codes in memory, so the caller writes them to a scratch file.

    The host has no memory to spare for them, and its page cache serves the same purpose.
    """
    return False


def cached_parts() -> list[Path]:
    """Returns no names, since the CPU keeps no parts in memory."""
    return []


def take_codes(name: Path) -> None:
    """Returns None, since the CPU keeps no parts in memory."""


def codes_to_host(codes: Codes) -> Codes:
    """Returns the codes unchanged, since they are already in host memory."""
    return codes
