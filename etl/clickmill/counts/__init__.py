"""This package stores and merges exact counts: the rows and clicks of each value in a column.

parts.py writes the counts of one part, and merging.py merges a day's parts. Both store counts as
the sorted runs of runs.py, beside the sums of cross_products.py. moments.py computes exact means
and deviations from counts.
"""
