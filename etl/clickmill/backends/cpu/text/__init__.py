"""These kernels convert between delimited text and blocks.

Start with `parser`, which drives the others. `lines` finds the cells, `fields` converts plainly
written ones quickly, and `cells` has the full rules for the rest. `formatting` writes blocks as
text, and `framing` turns length-prefixed strings into lines.
"""
