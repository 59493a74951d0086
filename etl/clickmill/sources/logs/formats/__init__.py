"""This package reads each format of a user's log into Arrow tables of raw cells.

base.py has the interface, and selection.py recognizes a file. records.py cuts text into whole
records for delimited.py, whose dialect comes from dialects.py, and for json_lines.py.
"""
