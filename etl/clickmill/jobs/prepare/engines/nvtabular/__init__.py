"""The engine that has NVTabular fit and apply the default recipe.

NVTabular needs old versions of pandas and Dask, so it runs in a Python environment of its own.

- engine.py implements `Engine`.
- environment.py builds that environment from pins.txt.
- script.py runs inside it, and process.py starts the script and exchanges messages with it.
- exchange.py converts the files that pass between the two sides, in the tasks of tasks.py.
"""
