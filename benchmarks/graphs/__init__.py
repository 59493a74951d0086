"""These benchmarks measure the graph commands, on Cora and on synthetic graphs.

python -m benchmarks.graphs --data DIR [--cora FOLDER] [--pyg-python PYTHON] [--only NAME...]
"""
