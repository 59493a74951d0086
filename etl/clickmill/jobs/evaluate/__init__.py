"""Implements `clickmill evaluate`, which scores model versions on the same labelled rows.

- job.py has the steps of the command, in order.
- versions.py finds the versions that the user named, and days.py the rows.
- figures.py turns the metrics into the result, and experiments.py averages them over seeds.
- table.py writes that as Markdown or CSV.

The scoring is in `jobs/comparison/`, and the statistics are in `clickmill.evaluation`.
"""
