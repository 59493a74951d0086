"""The networks of networks.py as ONNX graphs, built from stored weights without torch."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from clickmill.arrays import Array
from clickmill.models.stored import EMBEDDINGS, MATRIX, Model

OPSET, IR_VERSION = 17, 8
"""Old enough for Triton from 2023 on."""
DENSE, SPARSE, EMBEDDED, SCORE = "dense", "sparse", "embedded", "score"


class _Builder:
    """A value is the name of a node's output. Arrays and lists become constants."""

    def __init__(self, model: Model) -> None:
        self.shape, self.settings, self._weights = model.shape, model.card.settings, model.weights
        self.dense, self.fields = len(self.shape.inputs.dense), len(self.shape.inputs.sparse)
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def op(self, kind: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        name = name or f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [name], **attributes))
        return name

    def score(self, embedded: str, name: str = "") -> str:
        dense, counts = DENSE, self.shape.inputs.are_counts
        if any(counts):
            size = self.op("Log", self.op("Add", self.op("Abs", dense), np.float32(1)))
            dense = self.op("Where", counts, self.op("Mul", self.op("Sign", dense), size), dense)
        kind = self.settings.model
        build = self._dlrm if kind == "dlrm" else self._dcn if "dcn" in kind else self._shallow
        logits = self.op("Add", build(dense, embedded), self._weights["bias"])
        # ONNX Runtime's own Sigmoid is an approximation that is poor for tiny scores.
        odds_against = self.op("Exp", self.op("Neg", self.op("Reshape", logits, [-1])))
        return self.op("Reciprocal", self.op("Add", odds_against, np.float32(1)), name=name)

    def finish(self, other: Any) -> onnx.ModelProto:
        dense = helper.make_tensor_value_info(DENSE, TensorProto.FLOAT, ["n", self.dense])
        score = helper.make_tensor_value_info(SCORE, TensorProto.FLOAT, ["n"])
        inputs = [dense, other] if self.dense else [other]
        graph = helper.make_graph(self.nodes, self.settings.model, inputs, [score], self.constants)
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="clickmill"
        )

    def _constant(self, values: Any) -> str:
        self.constants.append(
            numpy_helper.from_array(np.array(values), f"constant_{len(self.constants)}")
        )
        return str(self.constants[-1].name)

    def _linear(self, name: str, values: str) -> str:
        bias = [self._weights[f"{name}.bias"]] if f"{name}.bias" in self._weights else []
        return self.op("Gemm", values, self._weights[f"{name}.weight"], *bias, transB=1)

    def _mlp(self, name: str, values: str) -> str:
        for layer in range(sum(key.startswith(f"{name}.") for key in self._weights) // 2):
            values = self.op("Relu", self._linear(f"{name}.{layer}", values))
        return values

    def _tower(self, values: str, *beside: str) -> str:
        return self._linear("head", self.op("Concat", self._mlp("deep", values), *beside, axis=1))

    def _with_dense(self, vectors: str, dense: str) -> str:
        flat = self.op("Flatten", vectors)
        return self.op("Concat", flat, dense, axis=1) if self.dense else flat

    def _shallow(self, dense: str, embedded: str) -> str:
        dim, scale = self.shape.dim, np.float32(self.shape.shallow_scale)
        weights = self.op("Flatten", self.op("Slice", embedded, [dim], [dim + 1], [2]))
        terms = [self.op("Mul", self.op("ReduceSum", weights, [1]), scale)]
        if self.dense:
            terms.append(self.op("MatMul", dense, self._weights["linear"][:, None]))
        vectors = self.op("Slice", embedded, [0], [dim], [2]) if dim else ""
        if "fm" in self.settings.model:
            terms.append(
                self.op("Mul", self._twice_the_dots(dense, vectors), scale / np.float32(2))
            )
        if self.settings.model in ("wdl", "deepfm"):
            terms.append(self._tower(self._with_dense(vectors, dense)))
        return self.op("Sum", *terms)

    def _twice_the_dots(self, dense: str, vectors: str) -> str:
        total, factors = self.op("ReduceSum", vectors, [1], keepdims=0), self._weights["factors"]
        squares = self.op("ReduceSumSquare", self.op("Flatten", vectors), axes=[1])
        if self.dense:
            total = self.op("Gemm", dense, factors, total)
            norms = np.square(factors).sum(axis=1, keepdims=True)
            squares = self.op("Gemm", self.op("Mul", dense, dense), norms, squares)
        return self.op("Sub", self.op("ReduceSumSquare", total, axes=[1]), squares)

    def _dcn(self, dense: str, embedded: str) -> str:
        first = last = self._with_dense(embedded, self._mlp("bottom", dense))
        for layer in range(self.settings.cross_layers):
            is_narrowed = f"narrowings.{layer}.weight" in self._weights
            source = self._linear(f"narrowings.{layer}", last) if is_narrowed else last
            last = self.op(
                "Add", self.op("Mul", first, self._linear(f"crosses.{layer}", source)), last
            )
            if self.settings.model == "dcn":
                last = self.op("Add", last, self._weights["shifts"][layer])
        return self._tower(last) if self.settings.stacked else self._tower(first, last)

    def _dlrm(self, dense: str, vectors: str) -> str:
        bottom, count = [self._mlp("bottom", dense)] if self.dense else [], self.fields
        for vector in bottom:
            vectors, count = (
                self.op("Concat", self.op("Unsqueeze", vector, [1]), vectors, axis=1),
                count + 1,
            )
        dots = self.op("MatMul", vectors, self.op("Transpose", vectors, perm=[0, 2, 1]))
        flat = self.op("Flatten", dots)
        # Each vector's dots with the later ones lie together. Gather would copy them one by one.
        rows = (
            self.op("Slice", flat, [n * count + n + 1], [(n + 1) * count], [1])
            for n in range(count - 1)
        )
        return self._tower(self.op("Concat", *bottom, *rows, axis=1))


def network_graph(model: Model) -> onnx.ModelProto:
    """From the dense columns and the looked-up embeddings."""
    builder = _Builder(model)
    builder.score(EMBEDDED, SCORE)
    sides: list[str | int] = ["n", builder.fields, model.shape.width]
    return builder.finish(helper.make_tensor_value_info(EMBEDDED, TensorProto.FLOAT, sides))


def whole_graph(model: Model) -> onnx.ModelProto:
    """From the dense columns and the ids. The embeddings stay in their file, which lies beside it.

    An id out of range would read another column's table, so its row's score is NaN.
    """
    builder, shape, size = _Builder(model), model.shape, model.embeddings.nbytes
    matrix = TensorProto(name=MATRIX, data_type=TensorProto.FLOAT, dims=shape.matrix)
    matrix.data_location = TensorProto.EXTERNAL
    place = {
        "location": EMBEDDINGS,
        "offset": model.card.files[EMBEDDINGS].size - size,
        "length": size,
    }
    for key, value in place.items():
        matrix.external_data.add(key=key, value=str(value))
    builder.constants.append(matrix)
    op, ids = builder.op, builder.op("Cast", SPARSE, to=TensorProto.INT64)
    valid = op("Max", op("Min", ids, shape.inputs.limits.astype(np.int64) - 1), [0])
    folded = op("Mod", valid, shape.table_rows) if shape.settings.max_table_rows else valid
    scores = builder.score(op("Gather", MATRIX, op("Add", folded, shape.offsets)))
    excess = op("ReduceSum", op("Abs", op("Sub", ids, valid)), [1], keepdims=0)
    op("Where", op("Equal", excess, 0), scores, np.float32("nan"), name=SCORE)
    return builder.finish(
        helper.make_tensor_value_info(SPARSE, TensorProto.INT32, ["n", builder.fields])
    )


def by_onnx(model: Model) -> Callable[[Array, Array], Array]:
    """Each call uses one core, and several threads may call at once."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read once, as the library loads.
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_mem_pattern = False  # It would keep a plan for each size of batch.
    try:
        graph = network_graph(model).SerializeToString()
        session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # Its errors have no other base.
        raise model.damaged(f"its network does not fit its settings ({error})") from None

    def forward(dense: Array, embedded: Array) -> Array:
        inputs = {DENSE: dense, EMBEDDED: embedded} if dense.shape[1] else {EMBEDDED: embedded}
        return session.run([SCORE], inputs)[0]  # type: ignore[no-any-return]

    return forward
