"""Builds small models whose weights are large enough to be stored separately from the graph."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

WIDTH = 80
INPUT = np.random.default_rng(0).standard_normal((2, WIDTH), dtype=np.float32)


def make_weight(seed):
    return np.random.default_rng(seed).standard_normal((WIDTH, WIDTH), dtype=np.float32)


def make_graph(nodes, inputs=("x",), outputs=("y",), initializers=(), dtype=TensorProto.FLOAT):
    def make_value_infos(names):
        return [helper.make_tensor_value_info(name, dtype, None) if isinstance(name, str) else name for name in names]

    return helper.make_graph(nodes, "g", make_value_infos(inputs), make_value_infos(outputs), list(initializers))


def make_model(*args, functions=(), **kwargs):
    opsets = [helper.make_opsetid("", 21), *([helper.make_opsetid("local", 1)] if functions else [])]
    return helper.make_model(make_graph(*args, **kwargs), opset_imports=opsets, functions=functions, ir_version=10)


def make_linear_model(seed=1):
    """Build y = x @ make_weight(seed) + 1."""
    nodes = [helper.make_node("MatMul", ["x", "w"], ["p"]), helper.make_node("Add", ["p", "b"], ["y"])]
    bias = np.ones(WIDTH, np.float32)
    return make_model(
        nodes, initializers=[numpy_helper.from_array(make_weight(seed), "w"), numpy_helper.from_array(bias, "b")]
    )


def make_chain_model():
    """Build a chain of three MatMuls, with weights in a Constant, in packed floats, and in a branch initializer."""
    then_branch = make_graph(
        [helper.make_node("MatMul", ["b", "w3"], ["c"])], [], ["c"], [numpy_helper.from_array(make_weight(3), "w3")]
    )
    else_branch = make_graph([helper.make_node("Identity", ["b"], ["d"])], [], ["d"])
    nodes = [
        helper.make_node("Constant", [], ["w1"], value=numpy_helper.from_array(make_weight(1))),
        helper.make_node("MatMul", ["x", "w1"], ["a"]),
        helper.make_node("MatMul", ["a", "w2"], ["b"]),
        helper.make_node("If", ["yes"], ["y"], then_branch=then_branch, else_branch=else_branch),
    ]
    packed = helper.make_tensor("w2", TensorProto.FLOAT, (WIDTH, WIDTH), make_weight(2).ravel())
    return make_model(nodes, initializers=[packed, numpy_helper.from_array(np.array(True), "yes")])


def write_model(proto, path, weights=None):
    """Save `proto` to `path` with the onnx package. If `weights` is set, every initializer goes to that file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(proto, path, save_as_external_data=bool(weights), location=weights, size_threshold=0)
    return path


def run_model(path):
    """Return the output of the model at `path` for `INPUT`, using ONNX Runtime directly."""
    return onnxruntime.InferenceSession(path).run(None, {"x": INPUT})[0]


def matches_linear_model(path, seed):
    return np.allclose(run_model(path), INPUT @ make_weight(seed) + 1, atol=1e-4)


def assert_chain_output(y):
    np.testing.assert_allclose(y, INPUT @ make_weight(1) @ make_weight(2) @ make_weight(3), atol=1e-2)
