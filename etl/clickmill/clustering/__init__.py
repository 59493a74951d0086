"""This package holds the clustering algorithms. It knows nothing about workspaces or commands.

KMeans is in `lloyd`, which drives a fit over the `shards` that an executor holds. It starts from
the k-means++ trials in `seeding`, and adds rows up in `fixed_point`. `estimator` gives it
scikit-learn's interface, and `scores` compares fits with different numbers of clusters.

DBSCAN is in `dbscan`. It runs the `searches` in the k-d trees that `trees` builds, and `batches`
shares that work among threads.
"""
