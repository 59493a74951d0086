"""KMeans over rows that lie in shards, on threads or on Dask."""
