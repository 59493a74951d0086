"""This package defines what the graph commands store, and loads without torch.

- stored.py is the built graph, and lists.py the form of its edges and features.
- sampling.py draws the neighbourhoods on which GraphSAGE works.
- settings.py has the hyperparameters, and vectors.py the file of learned vectors.
"""
