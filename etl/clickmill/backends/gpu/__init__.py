"""The GPU backend. Only `cuda_device`, `cudf_*` and `cuml_*` import NVIDIA's libraries."""
