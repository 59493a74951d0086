"""Where Dask runs, and how its progress is shown."""
