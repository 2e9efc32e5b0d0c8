"""Labels layers by block index and role, since exporters assign opaque names such as onnx::MatMul_727."""

from collections import Counter
from collections.abc import Collection, Iterator

import onnx_ir as ir

from onnxweld.graph.nodes import find_ancestors, get_constant_tensor, get_inputs, get_op_name, get_producer
from onnxweld.ops import ACTIVATION_OPS, ATTENTION_KERNELS, MOE, NORM_OPS, SDPA, get_operand_name
from onnxweld.quantize.context import QuantContext
from onnxweld.quantize.layers import ConvWeight, ExpertWeights, WeightMatrix
from onnxweld.quantize.weighted import WeightConsumer

_MAX_SEARCH_DEPTH = 12
_NONLINEAR_OPS = ("Gelu", "Relu", "Sigmoid", *ACTIVATION_OPS)


def build_layer_labels(context: QuantContext) -> dict[WeightMatrix, str]:
    """Return a unique label, such as "layer 3, MLP up", for each layer of `context`."""
    weighted_nodes = {consumer.node for consumers in context.layers.values() for consumer in consumers}
    labels, block_index, label_counts = {}, 1, Counter[str]()
    for layer, consumers in context.layers.items():
        role = _infer_role(consumers[-1], weighted_nodes)
        label = role if role in ("embeddings", "head", "convolution", "projection") else f"layer {block_index}, {role}"
        label_counts[label] += 1
        needs_suffix = role in ("convolution", "projection") or label_counts[label] > 1
        labels[layer] = f"{label} {label_counts[label]}" if needs_suffix else label
        block_index += role in ("MLP down", "experts")
    return labels


def _infer_role(consumer: WeightConsumer, weighted_nodes: Collection[ir.Node]) -> str:
    node, activation = consumer.node, consumer.activation
    if activation is None or isinstance(consumer.layer, ConvWeight | ExpertWeights):
        return "embeddings" if activation is None else "experts" if get_op_name(node) == MOE else "convolution"
    downstream_uses = list(_iter_downstream_uses(node.outputs[0], weighted_nodes, _MAX_SEARCH_DEPTH))
    attention_operands = [name for name in ("query", "key", "value") if (SDPA, name) in downstream_uses]
    if attention_operands:
        return "attention input" if len(attention_operands) > 1 else f"attention {attention_operands[0]}"

    def is_boundary(value: ir.Value) -> bool:
        return value.producer() in weighted_nodes or get_producer(value, *NORM_OPS, "Add") is not None

    upstream_ops = {get_op_name(ancestor) for ancestor in find_ancestors([activation], is_boundary)}
    if upstream_ops & {SDPA, "Loop", *ATTENTION_KERNELS}:
        return "attention output"
    if ("output", None) in downstream_uses:
        return "head"
    if not upstream_ops.isdisjoint(_NONLINEAR_OPS):
        return "MLP down"
    return "MLP up" if any(op_name in (*_NONLINEAR_OPS, "Mul") for op_name, _ in downstream_uses) else "projection"


def _iter_downstream_uses(
    value: ir.Value, weighted_nodes: Collection[ir.Node], max_depth: int
) -> Iterator[tuple[str, str | None]]:
    """Yield (operator name, operand name) for transitive uses of `value`, up to a weighted node, SDPA or residual."""
    if value.is_graph_output():
        yield "output", None
    for node, index in value.uses() if max_depth else ():
        yield get_op_name(node), get_operand_name(node, index)
        is_residual = get_op_name(node) == "Add" and not any(map(get_constant_tensor, get_inputs(node)))
        if node not in weighted_nodes and get_op_name(node) not in (SDPA, "Shape") and not is_residual:
            for output in node.outputs:
                yield from _iter_downstream_uses(output, weighted_nodes, max_depth - 1)
