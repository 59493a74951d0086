"""This package finds raw days, recognizes their file formats, and reads them into blocks.

1. `discovery` turns the user's inputs into days.
2. `input_splits` cuts each day's files into input splits.
3. `reading` reads one input split, on a worker.

Steps 2 and 3 leave all that depends on the file format to a reader from `readers`.
"""
