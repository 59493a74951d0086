"""This package is the GPU backend. Start with `backend`; the CUDA source is in kernels/.

Only `cuda_device`, `cudf_*` and `cuml_*` import NVIDIA's libraries.
"""
