"""This package trains GraphSAGE, with the coordinator, the servers and the trainers of `train`.

- plan.py describes a run, and examples.py divides the labels or edges for it.
- network.py is the model, and workload.py gives a trainer its batches and their loss.
- coordinator.py says how a run is evaluated and finished.
"""
