"""This package serves a workspace's models over the Open Inference Protocol, without torch or Dask.

`server` opens the ports and supervises the `worker` processes. In a worker, a request goes through:

1. `app`, `bodies` and `protocol`, or else the package `grpc`, which route, read and decode it;
2. `service`, which asks the `registry` for the loaded model version, and `inputs` to validate it;
3. `batching`, which groups it with the other requests that are waiting;
4. `version`, which encodes raw lines (`encoding`), looks up embeddings and runs the network.

Embeddings come from a memory-mapped file (`copies`), or from Redis (`store`) through a `cache`.
"""
