"""This module lists what Dask workers import before they are forked.

It imports nothing itself, so a command can start its workers before it loads any library.
"""

TASK_MODULES = (
    "clickmill.jobs.tasks",
    "clickmill.jobs.scan.tasks",
    "clickmill.jobs.prepare.tasks",
    "clickmill.jobs.stats.tasks",
    "clickmill.jobs.cluster.tasks",
    "clickmill.jobs.synth.tasks",
)
"""Workers share the memory of these modules. Each worker imports any other module for itself."""
