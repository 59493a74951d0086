"""This package holds what `train` and `graph train` share for starting their trainers.

- options.py declares the strategy's options, and strategies.py runs a plan under them.
- resources.py checks the memory and the disk first.
- checkpoints.py finds and verifies the folder of an unfinished run.
"""
