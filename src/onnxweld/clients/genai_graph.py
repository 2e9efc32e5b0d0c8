"""Adapts an optimized decoder in place for the behaviour that onnxruntime-genai cannot be configured for."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnxweld.assets.model_assets import Settings, get_context_length
from onnxweld.graph.nodes import get_attribute, get_input, get_op_name
from onnxweld.rewrite.editor import Editor

ROPE_LENGTH_INPUT = "rope_context_length"
_ROPE_INPUT_KEY = "com.microsoft.genai.rope_context_length_input"
_ROPE_THRESHOLD_KEY = "com.microsoft.genai.original_context_length"
# Marks the inserted nodes that pass through their first input, and the models that received the LongRoPE input.
_ADAPTATION_KEY = "onnxweld.genai_adaptation"


def get_longrope_threshold(config: Settings) -> int | None:
    """Return the token count above which LongRoPE uses its long factors, or None if `config` never switches to them."""
    parameters = config.get("rope_scaling") or config.get("rope_parameters") or {}
    for layer_parameters in (parameters, *parameters.values()):
        if isinstance(layer_parameters, dict) and "long_factor" in layer_parameters:
            key = "original_max_position_embeddings"
            threshold, context_length = config.get(key) or layer_parameters.get(key), get_context_length(config)
            if threshold and (context_length is None or threshold < context_length):
                return int(threshold)
    return None


def add_rope_length_input(model: ir.Model, threshold: int) -> None:
    """Declare the input and metadata that make GenAI recompute the KV cache when a sequence exceeds `threshold`.

    GenAI feeds the total sequence length. It takes part in the choice of factors, so that every chunk of a long prompt
    uses the long ones. The Phi model types are no alternative: they recompute only at a hard-coded length, only for a
    generated token, and not at all for a batch.
    """
    if _ROPE_INPUT_KEY in model.metadata_props:
        return
    editor = Editor(model)
    editor.snapshot_nodes()
    max_positions = [
        use.node
        for value in model.graph.inputs
        if value.name == "position_ids"
        for use in value.uses()
        if _is_global_maximum(use.node) and use.node.graph is model.graph
    ]
    length = ir.val(ROPE_LENGTH_INPUT, ir.DataType.INT64, [])
    model.graph.inputs.append(length)
    for node in max_positions:
        uses = list(node.outputs[0].uses())
        last_position = editor.op(
            "Cast", editor.op("Sub", length, 1), to=int(get_input(node).dtype or ir.DataType.INT64)
        )
        maximum = _mark_adaptation(editor.op("Max", node.outputs[0], last_position))
        for consumer, index in uses:
            consumer.replace_input_with(index, maximum)
    editor.sort_and_remove_dead_values()
    model.metadata_props.update(
        {_ROPE_INPUT_KEY: ROPE_LENGTH_INPUT, _ROPE_THRESHOLD_KEY: str(threshold), _ADAPTATION_KEY: ROPE_LENGTH_INPUT}
    )


def suppress_logits(
    model: ir.Model,
    vocabulary_size: int,
    token_ids: Sequence[int],
    first_step_token_ids: Sequence[int] = (),
    *,
    min_sequence_length: int = 0,
) -> None:
    """Set the logits of `token_ids` to the lowest float, and those of `first_step_token_ids` while the cache is empty.

    No logit changes while the sequence is shorter than `min_sequence_length`. That parameter and `first_step_token_ids`
    read the length of the cache, and so require a model whose past and present do not share a buffer.
    """
    if not (token_ids or first_step_token_ids):
        return
    graph, editor = model.graph, Editor(model)
    index, logits = next((index, value) for index, value in enumerate(graph.outputs) if value.name == "logits")
    assert logits.dtype is not None
    # Rows of upper bounds: for no suppression, for every step, and for the first step.
    bounds = np.full((3, vocabulary_size), logits.dtype.max, logits.dtype.numpy())
    for row, suppressed_ids in ((1, token_ids), (2, [*token_ids, *first_step_token_ids])):
        bounds[row, np.isin(np.arange(vocabulary_size), suppressed_ids)] = logits.dtype.min
    editor.snapshot_nodes()
    editor.set_insertion_point(None)
    if first_step_token_ids or min_sequence_length:
        upper_bound = editor.op("Gather", bounds, _emit_step_index(editor, min_sequence_length))
        bounded = editor.op("Min", logits, upper_bound)
    else:
        bounded = editor.op("Min", logits, bounds[1])
    bounded.type, bounded.shape = logits.type, logits.shape
    graph.outputs[index] = _mark_adaptation(bounded)
    logits.name, bounded.name = bounded.name, logits.name
    editor.sort_and_remove_dead_values()


def remove_genai_adaptations(model: ir.Model) -> None:
    """Undo `add_rope_length_input` and `suppress_logits`, which restores the verified inputs and logits of `model`."""
    graph = model.graph
    nodes = [node for node in graph if _ADAPTATION_KEY in node.metadata_props]
    for node in nodes:
        original, adapted = get_input(node), node.outputs[0]
        if adapted.is_graph_output():
            original.name, adapted.name = adapted.name, original.name
            original.type, original.shape = adapted.type, adapted.shape
        adapted.replace_all_uses_with(original, replace_graph_outputs=True)
    if nodes:
        RemoveUnusedNodesPass()(model)
    for value in list(graph.inputs):
        if value.name == model.metadata_props.get(_ADAPTATION_KEY) and not value.uses():
            graph.inputs.remove(value)
            for key in (_ROPE_INPUT_KEY, _ROPE_THRESHOLD_KEY, _ADAPTATION_KEY):
                del model.metadata_props[key]


def _is_global_maximum(node: ir.Node) -> bool:
    return get_op_name(node) == "ReduceMax" and not any(node.inputs[1:]) and not get_attribute(node, "axes")


def _emit_step_index(editor: Editor, min_sequence_length: int) -> ir.Value:
    """Emit 0 for a sequence shorter than `min_sequence_length`, else 2 if the cache is empty, else 1."""
    inputs = {str(value.name): value for value in editor.model.graph.inputs}
    past = next(value for name, value in inputs.items() if name.endswith(".decoder.key"))
    past_length = editor.op("Gather", editor.op("Shape", past), 2)
    total_length = editor.op("Add", past_length, editor.op("Gather", editor.op("Shape", inputs["input_ids"]), 1))
    step_index = editor.op("Where", editor.op("Equal", past_length, 0), 2, 1)
    return editor.op("Where", editor.op("Less", total_length, min_sequence_length), 0, step_index)


def _mark_adaptation(value: ir.Value) -> ir.Value:
    node = value.producer()
    assert node is not None
    node.metadata_props[_ADAPTATION_KEY] = "1"
    return value
