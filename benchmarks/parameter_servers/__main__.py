"""This is the command line of the benchmarks of parameter servers."""

import argparse
from pathlib import Path

from benchmarks.measure import Report
from benchmarks.parameter_servers.elasticity import elasticity
from benchmarks.parameter_servers.memory import memory
from benchmarks.parameter_servers.traffic import link, strategies, sweep

BENCHMARKS = {each.__name__: each for each in (strategies, sweep, link, memory, elasticity)}

parser = argparse.ArgumentParser(description="Measure training with parameter servers.")
parser.add_argument("--data", type=Path, default=Path("bench-data"))
parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
arguments = parser.parse_args()
report = Report()
for name in arguments.only:
    BENCHMARKS[name](arguments.data.absolute(), report)
report.finish()
