"""This baseline is a minimal model server built on FastAPI and ONNX Runtime.

usage: server.py MODEL.onnx PORT THREADS WORKERS

It accepts Triton's binary tensors and validates nothing. It scores in the event loop, which is the
fastest arrangement for it. uvicorn runs it on uvloop and httptools, like clickmill's server.
"""

import json
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI, Request, Response

LENGTH, TYPES = "inference-header-content-length", {"FP32": np.float32, "INT32": np.int32}

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(sys.argv[3])
session, app = onnxruntime.InferenceSession(sys.argv[1], options), FastAPI()


@app.get("/v2/health/ready")
async def ready():
    """Answers the readiness probe with status 200."""
    return Response()


@app.post("/v2/models/{name}/infer")
async def infer(name: str, request: Request):
    """Scores the request's binary tensors, and returns the scores as a binary tensor."""
    body, at, inputs = await request.body(), int(request.headers[LENGTH]), {}
    for tensor in json.loads(body[:at])["inputs"]:
        size = tensor["parameters"]["binary_data_size"]
        values = np.frombuffer(body[at : at + size], TYPES[tensor["datatype"]])
        inputs[tensor["name"]], at = values.reshape(tensor["shape"]), at + size
    [scores] = session.run(None, inputs)
    output = {"name": "score", "datatype": "FP32", "shape": scores.shape}
    output["parameters"] = {"binary_data_size": scores.nbytes}
    head = json.dumps({"model_name": name, "outputs": [output]}).encode()
    return Response(head + scores.tobytes(), headers={LENGTH: str(len(head))})


if __name__ == "__main__":
    port, workers = int(sys.argv[2]), int(sys.argv[4])
    uvicorn.run(
        app if workers == 1 else "server:app",
        host="127.0.0.1",
        port=port,
        workers=workers,
        log_level="error",
        access_log=False,
    )
