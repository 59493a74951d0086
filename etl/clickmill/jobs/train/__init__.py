"""Implements `clickmill train`, which trains a model on the prepared rows and adds a new version.

This package plans the run in the parent process. The ranks run the code in `clickmill.training`.

- job.py has the steps of the command, in order.
- spec.py resolves the options into a run spec, with settings.py (the model's settings), days.py
  (the train/validation split), exclusion.py (`--exclude`) and from_model.py (`--from`).
- data.py selects the run's rows and builds the training plan, with rows.py (selections and
  samples), negatives.py (`--negative-rate`) and row_order.py (a shuffle on disk for sorted input).
- graph_vectors.py checks and converts the vectors of `--init-embeddings`.
- `jobs.trainers` checks the resources, finds an interrupted run, and starts the processes.
- new_version.py turns a finished run into a version, and gate.py decides whether it goes live.
"""
