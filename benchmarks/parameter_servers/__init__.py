"""These benchmarks measure training with parameter servers, on synthetic rows with real processes.

python -m benchmarks.parameter_servers --data DIR [--only NAME...]
"""
