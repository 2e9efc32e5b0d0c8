"""Graph capture on WebGPU, which records a decoder once and replays it. No node may fall back to the CPU."""

import onnx_ir as ir

from onnxweld.errors import OnnxweldError
from onnxweld.graph.nodes import INT64, describe_node, get_input, get_input_permutations, get_op_name, get_producer
from onnxweld.ops import GQA, get_definition, get_operand
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.rule import Patch, rebuild_node, rule
from onnxweld.targets import CAPTURABLE_OPS


@rule("capture", "MatMul")
def remove_matmul_expand(node: ir.Node, builder: Builder) -> Patch | None:
    """Remove an Expand over the batch in front of a MatMul, which broadcasts without a Shape node."""
    inference, expand = builder.inference, get_producer(get_input(node), "Expand")
    if not builder.spec.target.graph_capture or expand is None or inference.get_rank(get_input(expand)) < 2:
        return None
    has_same_matrix_shape = inference.get_shape(get_input(expand))[-2:] == inference.get_shape(get_input(node))[-2:]
    other_has_full_batch = inference.get_shape(get_input(node, 1))[:-2] == inference.get_shape(node.outputs[0])[:-2]
    return rebuild_node(node, builder, x=get_input(expand)) if has_same_matrix_shape and other_has_full_batch else None


@rule("capture", "Min")
def count_tokens_on_device(node: ir.Node, builder: Builder) -> ir.Value | None:
    """Replace the new-token count that bounds each row's last position by a ReduceSum, which needs no Shape node."""
    inference, op = builder.inference, builder.op
    if not builder.spec.target.graph_capture or len(node.inputs) != 2:
        return None
    for positions, bound in get_input_permutations(node):
        for ids in builder.graph.inputs:
            shape = inference.get_shape(ids) if inference.get_value_info(ids).dtype == INT64 else ()
            if (
                len(shape) == 2
                and inference.get_shape(positions) == shape[:1]
                and inference.get_content(bound) == [shape[1]]
            ):
                return op("Min", positions, builder.reduce("ReduceSum", builder.cast(op("Equal", ids, ids), INT64), 1))
    return None


def check_capturable(builder: Builder) -> None:
    """Raise `OnnxweldError` unless the model is a GroupQueryAttention decoder that runs entirely on the device."""
    graph = builder.model.graph
    if not any(get_op_name(node) == GQA and get_operand(node, "past_key") for node in graph):
        raise OnnxweldError(
            "--graph-capture needs a decoder whose cache GroupQueryAttention can take over, and this is none; "
            "`onnxweld inspect` with the same options says what its attention became"
        )
    for node in graph:
        dtype = (
            builder.model_inference.get_value_info(
                node.outputs[0] if get_op_name(node) == "Where" else get_input(node)
            ).dtype
            if node.inputs
            else None
        )
        if dtype is None or not (
            get_op_name(node) in CAPTURABLE_OPS.get(dtype, ())
            or builder.target.supports_kernel(get_op_name(node), dtype)
        ):
            raise OnnxweldError(
                f"--graph-capture cannot be met, since {describe_node(node)} needs the CPU{_get_capture_hint(graph)}"
            )


def _get_capture_hint(graph: ir.Graph) -> str:
    caches = {get_operand(node, name) for node in graph for name in get_definition(node).state}
    if any(get_op_name(node) == "Shape" and get_input(node) in caches for node in graph):
        return "; the model reads the shape of its cache, so export it with an input for the positions"
    return ""
