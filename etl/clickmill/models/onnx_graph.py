"""This module builds the networks of networks.py as ONNX graphs, from their stored weights.

A version therefore holds no code, and serving needs no torch.
"""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from clickmill.arrays import Array
from clickmill.models.stored import EMBEDDINGS_FILE, EMBEDDINGS_TENSOR, Model

# These versions are old enough for every Triton release since 2023.
OPSET = 17
IR_VERSION = 8

DENSE, SPARSE, EMBEDDED, SCORE = "dense", "sparse", "embedded", "score"
"""These are the names of the graphs' inputs and output."""

_LOG_FATAL_ONLY = 4


class _GraphBuilder:
    """A builder that collects the nodes of one model's graph.

    Its methods take and return tensors by name: a string names an input or a node's output.
    """

    def __init__(self, model: Model) -> None:
        self._shape = model.shape
        self._settings = model.metadata.settings
        self._weights = model.weights
        self._dense_count = len(model.shape.inputs.dense)
        self._nodes: list[Any] = []
        self.constants: list[Any] = []

    def op(self, op_type: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """Adds a node and returns its output. An input that is not a string becomes a constant."""
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        name = name or f"{op_type}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(op_type, names, [name], **attributes))
        return name

    def add_network(self, embedded: str, name: str = "") -> str:
        """Adds the nodes from the dense input and `embedded` to the scores, and returns those."""
        dense = DENSE
        is_integer_column = self._shape.inputs.is_integer_column
        if any(is_integer_column):
            magnitude = self.op("Log", self.op("Add", self.op("Abs", dense), np.float32(1)))
            signed_log = self.op("Mul", self.op("Sign", dense), magnitude)
            dense = self.op("Where", is_integer_column, signed_log, dense)
        if self._settings.model == "dlrm":
            logits = self._dlrm(dense, embedded)
        elif self._settings.model in ("dcn", "dcnv2"):
            logits = self._dcn(dense, embedded)
        else:
            logits = self._linear_family(dense, embedded)
        logits = self.op("Add", logits, self._weights["bias"])
        # This is 1 / (1 + exp(-x)). ONNX Runtime's Sigmoid approximates tiny scores poorly.
        odds_against = self.op("Exp", self.op("Neg", self.op("Reshape", logits, [-1])))
        return self.op("Reciprocal", self.op("Add", odds_against, np.float32(1)), name=name)

    def finish(self, categorical_input: onnx.ValueInfoProto) -> onnx.ModelProto:
        """Returns the model, whose inputs are the dense columns, if any, and the one given."""
        dense = helper.make_tensor_value_info(DENSE, TensorProto.FLOAT, ["n", self._dense_count])
        score = helper.make_tensor_value_info(SCORE, TensorProto.FLOAT, ["n"])
        inputs = [dense, categorical_input] if self._dense_count else [categorical_input]
        graph = helper.make_graph(
            self._nodes, self._settings.model, inputs, [score], self.constants
        )
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="clickmill"
        )

    def _constant(self, values: Any) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(values), name))
        return name

    def _linear(self, layer: str, values: str) -> str:
        """Applies the `nn.Linear` that has this name in the stored weights."""
        parameters = [self._weights[f"{layer}.weight"]]
        if f"{layer}.bias" in self._weights:
            parameters.append(self._weights[f"{layer}.bias"])
        return self.op("Gemm", values, *parameters, transB=1)

    def _mlp(self, name: str, values: str) -> str:
        """Applies the `Mlp` that has this name in the stored weights. It may have no layers."""
        parameter_count = sum(key.startswith(f"{name}.") for key in self._weights)
        for layer in range(parameter_count // 2):  # Each layer has a weight and a bias.
            values = self.op("Relu", self._linear(f"{name}.{layer}", values))
        return values

    def _top_logits(self, values: str, *bypass: str) -> str:
        return self._linear("head", self.op("Concat", self._mlp("deep", values), *bypass, axis=1))

    def _flatten_with_dense(self, vectors: str, dense: str) -> str:
        flat = self.op("Flatten", vectors)
        return self.op("Concat", flat, dense, axis=1) if self._dense_count else flat

    def _linear_family(self, dense: str, embedded: str) -> str:
        """Returns the logits of lr, fm, wdl or deepfm, which all add terms to a linear model."""
        architecture = self._settings.model
        dim = self._shape.dim
        scale = np.float32(self._shape.shallow_scale)
        id_weights = self.op("Flatten", self.op("Slice", embedded, [dim], [dim + 1], [2]))
        terms = [self.op("Mul", self.op("ReduceSum", id_weights, [1]), scale)]
        if self._dense_count:
            terms.append(self.op("MatMul", dense, self._weights["linear"][:, None]))
        if architecture == "lr":
            return self.op("Sum", *terms)
        vectors = self.op("Slice", embedded, [0], [dim], [2])
        if architecture in ("fm", "deepfm"):
            doubled = self._doubled_fm_term(dense, vectors)
            terms.append(self.op("Mul", doubled, scale / np.float32(2)))
        if architecture in ("wdl", "deepfm"):
            terms.append(self._top_logits(self._flatten_with_dense(vectors, dense)))
        return self.op("Sum", *terms)

    def _doubled_fm_term(self, dense: str, vectors: str) -> str:
        """Returns twice the sum of all pairwise dot products: the sum squared minus the squares."""
        factors = self._weights["factors"]
        total = self.op("ReduceSum", vectors, [1], keepdims=0)
        squares = self.op("ReduceSumSquare", self.op("Flatten", vectors), axes=[1])
        if self._dense_count:
            total = self.op("Gemm", dense, factors, total)
            squared_norms = np.square(factors).sum(axis=1, keepdims=True)
            squares = self.op("Gemm", self.op("Mul", dense, dense), squared_norms, squares)
        return self.op("Sub", self.op("ReduceSumSquare", total, axes=[1]), squares)

    def _dcn(self, dense: str, embedded: str) -> str:
        x0 = self._flatten_with_dense(embedded, self._mlp("bottom", dense))
        x = x0
        for layer in range(self._settings.cross_layers):
            projected = x
            if f"narrowings.{layer}.weight" in self._weights:
                projected = self._linear(f"narrowings.{layer}", x)
            crossed = self.op("Mul", x0, self._linear(f"crosses.{layer}", projected))
            x = self.op("Add", crossed, x)
            if self._settings.model == "dcn":
                x = self.op("Add", x, self._weights["shifts"][layer])
        return self._top_logits(x) if self._settings.stacked else self._top_logits(x0, x)

    def _dlrm(self, dense: str, vectors: str) -> str:
        features = []
        vector_count = len(self._shape.inputs.sparse)
        if self._dense_count:
            bottom = self._mlp("bottom", dense)
            features.append(bottom)
            vectors = self.op("Concat", self.op("Unsqueeze", bottom, [1]), vectors, axis=1)
            vector_count += 1
        dots = self.op("MatMul", vectors, self.op("Transpose", vectors, perm=[0, 2, 1]))
        flat_dots = self.op("Flatten", dots)
        # Each row of the upper triangle is contiguous. Gather would copy its cells one by one.
        for row in range(vector_count - 1):
            start = row * vector_count + row + 1
            stop = (row + 1) * vector_count
            features.append(self.op("Slice", flat_dots, [start], [stop], [1]))
        return self._top_logits(self.op("Concat", *features, axis=1))


def network_graph(model: Model) -> onnx.ModelProto:
    """Returns a graph that scores dense columns and embeddings that the caller has looked up."""
    builder = _GraphBuilder(model)
    builder.add_network(EMBEDDED, SCORE)
    dimensions: list[str | int] = ["n", len(model.shape.inputs.sparse), model.shape.width]
    return builder.finish(helper.make_tensor_value_info(EMBEDDED, TensorProto.FLOAT, dimensions))


def graph_with_embeddings(model: Model) -> onnx.ModelProto:
    """Returns a graph that scores dense columns and ids, and looks the embeddings up itself.

    The graph refers to embeddings.safetensors as external data, so that file must lie beside it.
    An id out of range would read another column's table, so the row's score is NaN instead.
    """
    shape = model.shape
    builder = _GraphBuilder(model)
    builder.constants.append(_external_embeddings(model))
    op = builder.op
    ids = op("Cast", SPARSE, to=TensorProto.INT64)
    clamped_ids = op("Max", op("Min", ids, shape.inputs.id_counts.astype(np.int64) - 1), [0])
    table_rows = clamped_ids
    if shape.settings.max_table_rows:
        table_rows = op("Mod", clamped_ids, shape.table_rows)
    scores = builder.add_network(
        op("Gather", EMBEDDINGS_TENSOR, op("Add", table_rows, shape.offsets))
    )
    out_of_range = op("ReduceSum", op("Abs", op("Sub", ids, clamped_ids)), [1], keepdims=0)
    op("Where", op("Equal", out_of_range, 0), scores, np.float32("nan"), name=SCORE)
    return builder.finish(
        helper.make_tensor_value_info(SPARSE, TensorProto.INT32, ["n", len(shape.inputs.sparse)])
    )


def _external_embeddings(model: Model) -> TensorProto:
    """Returns a tensor that points to the matrix at the end of embeddings.safetensors."""
    matrix_bytes = model.embeddings.nbytes
    header_bytes = model.metadata.files[EMBEDDINGS_FILE].size - matrix_bytes
    tensor = TensorProto(
        name=EMBEDDINGS_TENSOR, data_type=TensorProto.FLOAT, dims=model.shape.matrix_shape
    )
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=EMBEDDINGS_FILE)
    tensor.external_data.add(key="offset", value=str(header_bytes))
    tensor.external_data.add(key="length", value=str(matrix_bytes))
    return tensor


def onnx_forward(model: Model) -> Callable[[Array, Array], Array]:
    """Returns a function that scores dense columns and looked-up embeddings with ONNX Runtime.

    Each call uses one core, and several threads may call it at once.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # The library reads this once, when it loads.
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = _LOG_FATAL_ONLY
    options.enable_mem_pattern = False  # It would keep a memory plan for each batch size.
    try:
        graph = network_graph(model).SerializeToString()
        session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors have no narrower base class.
        raise model.damaged_error(f"its network does not match its settings ({error})") from None

    def forward(dense: Array, embedded: Array) -> Array:
        inputs = {DENSE: dense, EMBEDDED: embedded} if dense.shape[1] else {EMBEDDED: embedded}
        return session.run([SCORE], inputs)[0]  # type: ignore[no-any-return]

    return forward
