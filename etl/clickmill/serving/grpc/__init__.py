"""This package speaks the gRPC form of the Open Inference Protocol. Only --grpc-port imports it.

`server` opens the port, `calls` routes and answers each call, and `streams` runs the streaming one.
`messages` defines the protocol's messages, `tensors` converts those of an inference, and `statuses`
translates errors. `arrivals` keeps requests that arrive together in one batch.
"""
