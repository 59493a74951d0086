"""Implements `clickmill graph train`, which learns a vector for each node with GraphSAGE.

job.py has the steps of the command, plan.py plans the run, and outputs.py stores its result. The
trainers run the code in `clickmill.training.graphs`.
"""
