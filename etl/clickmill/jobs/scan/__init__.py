"""The first pass over the raw days, which `prepare` and `stats` share.

The pass reads each day once, and leaves its counts in the workspace. The files, in order of use:

- inputs.py resolves the command's inputs to a list of days.
- retired.py takes days out of that list for good.
- matching.py recognises the files of a counted day after a move, a rename or decompression.
- day_state.py finds out which of the days have to be counted.
- count.py runs the tasks that read those days and merge their counts.
- staging.py holds the task that reads one input split, and tasks.py what the workers call.
- counted_day.py sums up the tasks' results in the manifest's record of the day.
- result.py holds the result fields that describe what was read.
"""
