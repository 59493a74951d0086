"""This package works out how a delimited text file is written, for `readers.text`.

`dialects` leads that work. It uses `decoding` for the encoding, `separators` for the separator,
`headers` for the header, and `field_roles` for the column of each field. `cells` and `lines` hold
the rules that they share. The rows themselves are parsed by the backends.
"""
