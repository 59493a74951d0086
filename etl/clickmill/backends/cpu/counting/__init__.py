"""These kernels count the values in a part, and look keys up in a vocabulary.

`parts` directs the counting. `hash_table` finds a column's distinct keys, `columns` counts them and
replaces each cell with a code, and `bit_packing` stores the codes compactly. `cross_products`
computes the sums that correlations need, and `merging` adds up counts. `look_up` finds ids, and
`small_batches` transforms the few rows of a serving request.
"""
