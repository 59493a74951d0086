"""`stats` writes stats.json, with exact statistics of the raw values, from the counts alone.

- job.py counts the days, and then decides what has to be computed again.
- describe.py assembles the statistics, from one task for each column (tasks.py and columns.py) and
  from the cross-products (correlations.py).
- days.py, frequencies.py, measures.py, summary.py and histogram.py do the arithmetic for a column.
- findings.py checks the label, columns and days, and vocabulary_sizes.py sizes the embeddings.
- document.py has the types of the parts of stats.json that the code reads back.
"""
