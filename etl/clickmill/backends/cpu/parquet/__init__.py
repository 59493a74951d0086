"""This package reads and writes Parquet pages directly, without building Arrow arrays.

`row_groups` fills blocks from the pages that `pages` decodes, `prefixes` measures prefix-coded
strings, and `writer` encodes output files. `thrift` and `field_ids` describe the format's metadata.
"""
