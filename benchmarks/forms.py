"""These benchmarks time `prepare` on common CSV variants, and `decompress` against `gzip -d`."""

import argparse
import os
from functools import partial
from pathlib import Path

import polars as pl

from benchmarks.inputs import DAYS
from benchmarks.measure import CLICKMILL, Report, Run, emptied, run, side_by_side, synthetic_days

DENSE = [f"I{n}" for n in range(1, 14)]
NAMES = ["label", *DENSE, *(f"C{n}" for n in range(1, 27))]
MAX_SLOWDOWN, DECOMPRESS_RATIO = 1.5, 2
"""These targets are the maximum slowdown on a CSV variant, and the minimum speedup over gzip."""

FORMS = {
    "comma, header, CRLF, Id": lambda rows: (rows.with_row_index("Id", 10_000_000), "\r\n"),
    "comma, header, 5.0": lambda rows: (rows.cast(dict.fromkeys(DENSE, pl.Float64)), "\n"),
}
"""Each CSV variant has a function that returns the converted rows and the line terminator."""


def rewritten(raw: Path, form: str, folder: Path) -> Path:
    """Writes the days in `raw` to a new folder as the CSV variant `form`, and returns its path."""
    folder.mkdir(parents=True)
    schema = {name: pl.String if name.startswith("C") else pl.Int32 for name in NAMES}
    for path in raw.glob("day_*"):
        rows, newline = FORMS[form](
            pl.scan_csv(path, separator="\t", has_header=False, schema=schema)
        )
        rows.sink_csv(
            folder / path.name, line_terminator=newline, float_scientific=False, float_precision=1
        )
    return folder


def bench_forms(options: argparse.Namespace, report: Report) -> None:
    """Times `prepare` on each CSV variant and on the original tab-separated files.

    Both inputs must give identical prepared rows.
    """
    report.table("prepare from", "time", "the clean file", "ratio")
    raw = synthetic_days(options.data, "text", DAYS, options.rows // DAYS)

    def prepare(folder: Path, watch: bool) -> Run:
        base = emptied(options.data / f"out-{folder.name}")
        return run([*CLICKMILL, "prepare", folder, "--base-dir", base, "--quiet"])

    for form in FORMS:
        other = rewritten(raw, form, emptied(options.data / "form"))
        contenders = {folder.name: partial(prepare, folder) for folder in (other, raw)}
        theirs, clean = side_by_side(contenders, options.repeats).values()
        outputs = [options.data / f"out-{name}/crit_parquet" for name in contenders]
        assert pl.read_parquet(outputs[0]).equals(pl.read_parquet(outputs[1]))
        ratio = theirs.seconds / clean.seconds
        report.row(form, theirs, clean, report.judge(f"{ratio:.2f}x", met=ratio <= MAX_SLOWDOWN))
        for folder in other, *(each.parent for each in outputs):
            emptied(folder)


def bench_decompress(options: argparse.Namespace, report: Report) -> None:
    """Times `clickmill decompress` and `gzip -d` on one day's archive.

    Both commands delete their input, so each run gets a new hard link to the archive. All outputs
    must have the same size.
    """
    report.table("one file", "clickmill decompress", "gzip -d", "ratio")
    archive = synthetic_days(options.data, "gzip", DAYS, options.rows // DAYS) / "day_0.gz"
    base, sizes = options.data / "out-unpacked", set()
    link = base / "crit_orig" / archive.name

    def unpack(command: list[object], watch: bool) -> Run:
        (emptied(base) / "crit_orig").mkdir(parents=True)
        os.link(archive, link)
        found = run(command)
        assert not link.exists()
        sizes.add(link.with_suffix("").stat().st_size)
        return found

    commands = {
        "clickmill": [*CLICKMILL, "decompress", "--base-dir", base, "--quiet"],
        # Without --force, gzip refuses a file that has another hard link.
        "gzip": ["gzip", "-d", "--force", link],
    }
    contenders = {name: partial(unpack, command) for name, command in commands.items()}
    ours, peer = side_by_side(contenders, options.repeats).values()
    [size], ratio = sizes, peer.seconds / ours.seconds
    report.row(
        f"{size / 1e9:.2f} GB",
        ours,
        peer,
        report.judge(f"{ratio:.1f}x", met=ratio >= DECOMPRESS_RATIO),
    )
    emptied(base)
