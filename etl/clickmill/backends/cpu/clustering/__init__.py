"""This package holds the CPU kernels for KMeans and DBSCAN.

`tiling` converts rows to tiles. `nearest` is the vectorized inner loop of KMeans, on which `kmeans`
builds full passes and `bounds` builds a pass that skips rows. `matrices` wraps those passes in the
interfaces that both backends share. `neighbours` has the k-d tree searches of DBSCAN.
"""
