"""This gRPC server answers ModelInfer without looking at it, which shows grpcio's own cost.

usage: grpc_server.py PORT
"""

import sys

import grpc
import uvloop


async def infer(request, context):
    """Returns a constant."""
    return b"reply"


async def main():
    """Serves until the process is ended."""
    methods = {"ModelInfer": grpc.unary_unary_rpc_method_handler(infer)}
    handler = grpc.method_handlers_generic_handler("inference.GRPCInferenceService", methods)
    server = grpc.aio.server(handlers=[handler])
    server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(main())
