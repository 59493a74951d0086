"""The engines, which do the computing when `prepare` fits and applies a transform.

base.py defines the interface, and selection.py maps the value of --engine to an implementation.
native.py uses clickmill's own kernels, and nvtabular/ drives NVTabular in a separate process.
"""
