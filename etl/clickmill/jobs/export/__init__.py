"""`export` writes the prepared rows in the files that another trainer reads.

Every row has an *output position*: its index in the training rows, followed by the validation rows
and then the test rows. Each output file holds one range of positions.

- job.py directs the steps, and checks.py refuses an export that cannot work.
- splitting.py turns --split into a split of the rows.
- row_export.py describes one export: its rows, its file names and its cache key.
- formats.py lists each format's files, and encodings.py turns rows into their bytes.
- staging.py writes all those files to a staging folder.
- placement.py gives each row its position, with the external sort in shuffle.py for --shuffle.
- files.py cuts the files into segments, which the tasks in tasks.py write in parallel.
- triton.py exports a model instead of rows.
"""
