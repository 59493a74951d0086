"""Implements `clickmill download`, which fetches raw days from the Hugging Face Hub or a mirror.

- job.py has the steps of the command, in order. `run` uses its `Download` too.
- pending.py compares crit_orig/ with the source, and lists the files that are missing.
- hub.py and mirror.py list and verify the files of the two kinds of source.
- transfer.py downloads one file, and recording.py enters it in its day's download record.
- published.py holds the licence and the row counts that Criteo has published.
"""
