"""This package decides where tasks run, starts the processes that run them, and shows progress.

Jobs use `runtime.Runtime`, which hands their tasks to one of the executors in `executors/`.
"""
