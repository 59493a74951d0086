"""The GPU backend. Only `probe` and `kernels` can be imported where CuPy is missing."""
