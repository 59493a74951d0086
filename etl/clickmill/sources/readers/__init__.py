"""This package holds the readers, each of which knows one file format.

`base.Reader` is the interface, and `selection.READERS` lists these:

- `parquet` reads Parquet files, with the help of `clickmill.sources.parquet`.
- `text` reads delimited text, with the help of `clickmill.sources.text`.

`streams` decompresses and checksums a file for a reader that takes it as a stream of bytes.
To add a format, write one more module here and add its reader to the list.
"""
