"""Makes a model's random operators deterministic across runs and across rewritten copies."""

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.inference import Inference
from onnxweld.graph.nodes import RANDOM_OPS, get_attribute, get_input, get_op_name
from onnxweld.io.load import copy_model
from onnxweld.transforms.canonicalize.prepare import flatten_model

_NOISE_TABLE_SIZE = 262_139  # a prime, so that the table's period aligns with no axis


def make_deterministic(model: ir.Model) -> ir.Model:
    """Return `model` with Random*Like operators replaced by a fixed noise table, and other random operators seeded."""
    if not any(get_op_name(node) in RANDOM_OPS for node in model.graph.all_nodes()):
        return model
    model = copy_model(model)
    flatten_model(model)
    inference = Inference.from_model(model)
    for node_index, node in enumerate([node for node in model.graph.all_nodes() if get_op_name(node) in RANDOM_OPS]):
        dtype = (
            get_attribute(node, "dtype") or inference.get_value_info(get_input(node)).dtype
            if get_op_name(node).endswith("Like")
            else None
        )
        if dtype and model.opset_imports[""] >= 11:
            _replace_with_table_lookup(node, ir.DataType(dtype), f"fixed noise {node_index}")
        elif "seed" not in node.attributes and get_op_name(node) != "Dropout":
            node.attributes["seed"] = ir.AttrFloat32("seed", 1.0)
    return model


def _replace_with_table_lookup(node: ir.Node, dtype: ir.DataType, name: str) -> None:
    rng, tape = np.random.default_rng(0), ir.tape.Tape()
    if get_op_name(node) == "RandomNormalLike":
        table = rng.normal(get_attribute(node, "mean", 0.0), get_attribute(node, "scale", 1.0), _NOISE_TABLE_SIZE)
    else:
        table = rng.uniform(get_attribute(node, "low", 0.0), get_attribute(node, "high", 1.0), _NOISE_TABLE_SIZE)

    def emit_constant(value: object) -> ir.Value:
        return tape.op("Constant", [], {"value": ir.tensor(np.asarray(value))})

    flat_indices = tape.op("Range", [emit_constant(0), tape.op("Size", [get_input(node)]), emit_constant(1)])
    flat_noise = tape.op(
        "Gather",
        [emit_constant(table.astype(dtype.numpy())), tape.op("Mod", [flat_indices, emit_constant(_NOISE_TABLE_SIZE)])],
    )
    noise = tape.op("Reshape", [flat_noise, tape.op("Shape", [get_input(node)])])
    for index, new_node in enumerate(tape.nodes):
        new_node.name = new_node.outputs[0].name = f"{name}.{index}"
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], tape.nodes, node.outputs, [noise])
