"""Quantizes the KV cache to int8, with a calibrated scale for each channel of each head."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.inference import Inference
from onnxweld.analysis.signature import Past, derive_signature
from onnxweld.errors import OnnxweldError
from onnxweld.graph.nodes import (
    F32,
    INT64,
    Array,
    Feed,
    get_attribute,
    get_attributes,
    get_input,
    get_op_name,
    get_producer,
)
from onnxweld.ops import GQA, ROTARY, get_definition, get_operand, get_operands, get_results, require_operand
from onnxweld.progress import Stage, report_stage
from onnxweld.quantize.context import QuantContext
from onnxweld.rewrite.builder import SLICE_END, Builder
from onnxweld.transforms.opset import raise_opset

Scales = dict[str, Array]  # by the name of a cache's input, [1, heads, 1, size]
_OPSET = 24  # the first with TensorScatter
_HEADROOM = 1.2  # the quantized range relative to the calibrated peak
_MIN_PEAK_RATIO = 0.02  # the floor of a channel's peak, relative to the largest in its head
_INT8 = ir.DataType.INT8


def calibrate_cache(context: QuantContext, feeds: Sequence[Feed]) -> Scales:
    """Return the scales of each cache, from its peak magnitudes on `feeds`."""
    if context.is_large:
        raise OnnxweldError("--cache int8 is calibrated by decoding, which needs a model that fits in memory")
    model = context.lower(context.model.clone())
    layers = _find_cache_layers(model)
    if not feeds:
        raise OnnxweldError("--cache int8 needs real text to calibrate on: pass --samples or --tokenizer")
    presents = {
        str(get_results(node)[y].name): (node, x) for node in layers for x, y in get_definition(node).state.items()
    }
    peaks: dict[str, Array] = {}
    with context.task.with_candidate(model).open() as runner:
        for completed_count, observations in enumerate(runner.run(feeds, presents), 1):
            for name, present in (item for observation in observations for item in observation.outputs.items()):
                node, operand_name = presents[name]
                magnitudes = (
                    _compute_rotary_pair_norms(present, node) if operand_name == "past_key" else np.abs(present)
                )
                peaks[name] = np.maximum(peaks.get(name, 0), magnitudes.max(axis=(0, 2), keepdims=True))
            report_stage(Stage.CALIBRATE_CACHE, completed_count, len(feeds))
    floors = {
        name: _MIN_PEAK_RATIO * x.max(axis=3, keepdims=True) + np.finfo(np.float32).tiny for name, x in peaks.items()
    }
    return {
        str(require_operand(*presents[name]).name): np.maximum(x, floors[name]) * np.float32(_HEADROOM / 127)
        for name, x in peaks.items()
    }


def quantize_cache(builder: Builder, scales: Scales) -> None:
    """Convert the cache inputs and outputs of the model to int8, with `scales`."""
    raise_opset(builder, _OPSET)
    builder.snapshot_nodes()
    for node in _find_cache_layers(builder.model):
        builder.set_insertion_point(node)
        pasts = [require_operand(node, name) for name in get_definition(node).state]
        for value in (*pasts, *node.outputs[1:]):
            value.type = ir.TensorType(_INT8)
        scale_values = [builder.emit_constant(scales[str(past.name)], "cache_scales") for past in pasts]
        # The 8-bit kernel is fast for one token, and several times slower than the fp32 kernel for more.
        is_single_token = builder.op("Equal", builder.emit_size(builder.inference.get_shape(get_input(node))[1]), 1)
        outputs = builder.emit_if(
            is_single_token,
            [F32, _INT8, _INT8],
            partial(_emit_int8_attention, node, scale_values, builder),
            partial(_emit_dequantized_attention, node, scale_values, builder),
        )
        for old_output, new_output in zip(node.outputs, outputs, strict=True):
            builder.replace_value(old_output, new_output)
        builder.remove_unused_nodes([node])
    builder.sort_and_remove_dead_values()


def _find_cache_layers(model: ir.Model) -> list[ir.Node]:
    pasts = derive_signature(Inference.from_model(model)).get_inputs_by_role(Past)
    layers: dict[ir.Node, None] = {}
    for value in (value for value in model.graph.inputs if value.name in pasts):
        match [node for node in value.consumers() if get_op_name(node) != "Shape"]:
            case [node] if (
                get_op_name(node) == GQA
                and value.dtype == F32
                and node.graph is model.graph
                and _are_presents_only_outputs(node)
            ):
                layers[node] = None
            case _:
                raise OnnxweldError(
                    f"--cache int8 needs the cache {value.name!r} to be fp32 and read only by GroupQueryAttention"
                )
    if not layers:
        raise OnnxweldError("--cache int8 needs a decoder with a KV cache, and this model has none")
    return list(layers)


def _are_presents_only_outputs(node: ir.Node) -> bool:
    return len(node.outputs) == 3 and all(x.is_graph_output() and not x.uses() for x in node.outputs[1:])


def _compute_rotary_pair_norms(keys: Array, node: ir.Node) -> Array:
    """Return the magnitudes of `keys`, with each rotary pair's norm, which both its channels reach at some position."""
    rotation, magnitudes = get_producer(get_operand(node, "key"), ROTARY), np.abs(keys)
    if rotation is None and not get_attribute(node, "do_rotary"):
        return np.asarray(magnitudes)
    width = (get_attribute(rotation, "rotary_embedding_dim") if rotation else 0) or keys.shape[-1]
    channels = np.arange(width)
    is_interleaved = get_attribute(rotation, "interleaved") if rotation else get_attribute(node, "rotary_interleaved")
    magnitudes[..., :width] = np.hypot(
        keys[..., channels], keys[..., channels ^ 1 if is_interleaved else np.roll(channels, width // 2)]
    )
    return np.asarray(magnitudes)


def _emit_int8_attention(node: ir.Node, scales: Sequence[ir.Value], builder: Builder) -> Sequence[ir.Value]:
    operands = get_operands(node) | {"k_scale": scales[0], "v_scale": scales[1]}
    quant_types = dict.fromkeys(("k_quant_type", "v_quant_type"), "PER_CHANNEL")
    return builder.emit_kernel(GQA, operands, 3, **get_attributes(node), **quant_types, kv_cache_bit_width=8)


def _emit_dequantized_attention(node: ir.Node, scales: Sequence[ir.Value], builder: Builder) -> Sequence[ir.Value]:
    """Emit fp32 attention that dequantizes only the filled part of the cache, and quantizes only the new part."""
    op, (batch, tokens, _) = builder.op, builder.inference.get_shape(get_input(node))
    total_length = op("Reshape", op("Cast", require_operand(node, "total_sequence_length"), to=int(INT64)), [1])
    past_length = op("Max", op("Sub", total_length, builder.emit_shape([tokens])), 0)
    pasts = {name: require_operand(node, name) for name in get_definition(node).state}
    filled = [op("Slice", past, [0], past_length, [2]) for past in pasts.values()]
    dequantized = [op("Mul", op("Cast", x, to=int(F32)), scale) for x, scale in zip(filled, scales, strict=True)]
    context, *presents = builder.emit_kernel(
        GQA, get_operands(node) | dict(zip(pasts, dequantized, strict=True)), 3, **get_attributes(node)
    )
    for present in presents:  # otherwise the runtime assumes the length of the past
        present.type, present.shape = ir.TensorType(F32), ir.Shape([None, None, f"{present.name}_length", None])
    quantized = [
        op("QuantizeLinear", op("Div", op("Slice", x, past_length, [SLICE_END], [2]), scale), np.float32(1), np.int8(0))
        for x, scale in zip(presents, scales, strict=True)
    ]

    def emit_scatter() -> list[ir.Value]:
        starts = op("Expand", past_length, builder.emit_shape([batch]))
        return [op("TensorScatter", past, x, starts, axis=2) for past, x in zip(pasts.values(), quantized, strict=True)]

    def emit_concat() -> list[ir.Value]:
        return [op("Concat", past, x, axis=2) for past, x in zip(filled, quantized, strict=True)]

    is_buffer = op("LessOrEqual", total_length, builder.emit_dim_size(pasts["past_key"], 2))
    return [context, *builder.emit_if(is_buffer, [_INT8, _INT8], emit_scatter, emit_concat)]
