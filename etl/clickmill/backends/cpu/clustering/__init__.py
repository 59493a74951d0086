"""This package holds the CPU kernels for KMeans and DBSCAN.

`tiling` converts rows to tiles, and `vectors` helps to write the loops over them. `nearest` finds a
tile's nearest centers with floats, and `quantized` finds them faster with integers. `passes` builds
the Lloyd pass from those two, `bounds` and `sums`. `kmeans` has the other passes over all rows, and
`seeding` has k-means++. `matrices` wraps all this in the interfaces that both backends share.
`mixed` and `mixed_kernels` do the same for rows with categories, and `results` serves both.

`neighbours` has the k-d tree searches of DBSCAN. `splits` sorts the nodes of its trees, and
`equal_rows` finds duplicate rows.
"""
