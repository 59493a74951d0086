"""This is the command line of the benchmarks of graphs."""

import argparse
import sys
from pathlib import Path

from benchmarks.graphs.cora import cora
from benchmarks.graphs.planted import planted
from benchmarks.graphs.power_law import build, epoch
from benchmarks.measure import Report

NAMES = "cora", "build", "epoch", "planted"

parser = argparse.ArgumentParser(description="Measure the graph commands.")
parser.add_argument("--data", type=Path, default=Path("bench-data"))
parser.add_argument("--cora", type=Path, help="The folder with cora.cites and cora.content.")
parser.add_argument(
    "--pyg-python", default=sys.executable, help="A Python with torch_geometric and pyg_lib."
)
parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
arguments = parser.parse_args()
if "cora" in arguments.only and not arguments.cora:
    parser.error("Give --cora, or leave that benchmark out with --only.")
data, report = arguments.data.absolute(), Report()
if "cora" in arguments.only:
    cora(data, arguments.cora, report)
if "build" in arguments.only:
    build(data, report)
if "epoch" in arguments.only:
    epoch(data, arguments.pyg_python, report)
if "planted" in arguments.only:
    planted(data, report)
report.finish()
