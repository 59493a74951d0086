"""This package holds the code that runs inside the ranks of a training run.

`clickmill.jobs.train` writes a training plan (`plan`) and starts one process per rank (`rank`).
Each rank runs the training loop (`loop`). The loop takes batches from `loader`, or from
`device_loader` on a GPU, and gives them to a `trainer`, which holds the network, the optimizer and
the embedding tables (`tables` with one rank, `sharded_tables` with several). `dataset` offers the
same loader to a user's own PyTorch loop. A `row_selection` says which rows a loader reads, and
`row_decoding` reads them from Parquet.

`plan` and `loader` must not import torch, because the parent process uses them too.
"""
