"""`cluster` groups the prepared rows by some of their columns, with KMeans or DBSCAN.

- job.py chooses the algorithm, and hands over to kmeans.py or dbscan.py.
- settings.py, columns.py and centers.py work out what was asked for, and needs.py what it takes.
- source.py and vocabularies.py lead back to the raw values. space.py derives from them the space
  in which rows are clustered, and space_reader.py reads the rows in it.
- kmeans_rows.py loads the rows, kmeans_fit.py runs the iterations, and solver.py lets cuML take
  those over. sweep.py compares several values of k.
- matching.py gives the clusters the ids and the names of earlier ones, from the rows of sample.py.
- profiles.py describes the clusters, with the help of the profile_*.py files.
- outputs.py commits the results of either algorithm.
- tasks.py, dbscan_tasks.py, profile_tasks.py, tallies.py and parquet.py run on the workers.

The algorithms are in `clickmill.clustering`, and the saved model in `clickmill.transform.segments`.
"""
