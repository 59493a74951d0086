"""This package reads and writes Parquet pages directly, without building Arrow arrays.

`row_groups` reads rows from the pages that `pages` checks and decompresses, with the kernels in
`page_headers`, `snappy` and `page_values`. `rows` and `cells` read whole rows and single cells of
prepared files, and `prefixes` measures prefix-coded strings. `writer` encodes output files, and
`lists` and `strings` add the other columns of a user's log, which `splicing` joins with them.
`thrift` and `field_ids` describe the format's metadata.
"""
