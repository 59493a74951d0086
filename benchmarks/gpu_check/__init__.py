"""`make gpu-check` runs every check that needs a real GPU, and prints one report.

sections.py lists the checks, running.py runs them, and report.py formats the results.
"""
