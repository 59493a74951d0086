"""This package starts the ranks of a training run as processes, and watches them until they exit.

`coordinator` runs the whole process group from the first node. On every node, `resources` decides
how many ranks to run, and `node` starts and watches them. `rank` and `gloo_listener` run inside
each rank. Nothing here imports torch.

torch's `elastic_launch` (2.13) was tried instead. Its watchdog answers a frozen rank by killing the
caller too, its ranks outlive a killed parent, and importing it costs the parent about 190 MB.
"""
