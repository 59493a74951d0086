"""`cluster` groups the prepared rows by their dense columns, with KMeans or DBSCAN.

- job.py chooses the algorithm, and hands over to kmeans.py or dbscan.py.
- settings.py, columns.py and centers.py work out what was asked for, and needs.py what it takes.
- kmeans_fit.py runs the iterations of KMeans, and solver.py lets cuML take them over.
- profiles.py describes the clusters, with the help of the profile_*.py files.
- outputs.py commits the results of either algorithm.
- tasks.py, dbscan_tasks.py, tallies.py and parquet.py run on the workers.

The algorithms themselves are in `clickmill.clustering`.
"""
