"""These kernels count the values in a block, and look keys up in a vocabulary.

`hash_table` counts a column and replaces its keys with codes, which `bit_packing` stores compactly.
`cross_products` computes the sums that correlations need, and `small_batches` transforms the few
rows of a serving request.
"""
