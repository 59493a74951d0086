"""`synth` writes seeded, made-up days with the shape of Criteo's Terabyte logs to crit_orig/.

- job.py finds the days that are missing, has them written, and moves them into place.
- shape.py holds the summary statistics of the real logs, and rows.py draws rows that follow them.
- files.py writes those rows as text, gzip or Parquet, and tasks.py wraps that as a task.
"""
