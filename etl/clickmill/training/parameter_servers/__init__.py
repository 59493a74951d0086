"""This package trains a model whose embedding rows are held by parameter servers.

The job's own process is the coordinator. It starts the servers and the trainers, and hands out the
steps of the training as leases. Trainers pull rows from the servers and push gradients to them.

- coordinator.py directs the run, with team.py (the members) and placement.py (where they run).
- program.py is what each member runs: server.py or trainer.py.
- layout.py says which server has a row, and shard.py holds a server's rows.
- cache.py is a trainer's cache of rows, and table_client.py connects it to the servers.
- dense_copy.py holds the dense layers, and trainer_group.py joins trainers for the all-reduce.
- row_access.py leads a trainer to its rows, and weights.py loads and saves a member's weights.
- workload.py says what they need to know of a model. click_workload.py and click_coordinator.py
  are for click models, and `training.graphs` has the same for graphs.
- settings.py has the run's settings, and messages.py all that its members say to each other.
"""
