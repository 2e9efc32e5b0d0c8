"""Wraps a model with an int8 KV cache in the floating-point interface of its original."""

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.signature import derive_signature
from onnxweld.graph.nodes import F32, get_attribute
from onnxweld.io.load import copy_model
from onnxweld.ops import get_operand, require_operand
from onnxweld.rewrite.editor import Editor


def wrap_with_float_cache(model: ir.Model) -> ir.Model:
    """Return `model` with a float32 cache interface: pasts are quantized on input, and presents dequantized on output.

    Quantizing a dequantized cache is lossless. A model without an int8 cache is returned unchanged.
    """
    if not any(get_attribute(node, "kv_cache_bit_width") == 8 for node in model.graph.all_nodes()):
        return model
    model = copy_model(model)
    graph, editor = model.graph, Editor(model)
    carried, outputs = derive_signature(editor.inference).carried, {value.name: value for value in graph.outputs}
    editor.snapshot_nodes()
    for node in [node for node in graph.all_nodes() if get_operand(node, "k_scale")]:
        for past_operand, scale_operand in (("past_key", "k_scale"), ("past_value", "v_scale")):
            past, scales = require_operand(node, past_operand), require_operand(node, scale_operand)
            if past.name not in carried or past.dtype != ir.DataType.INT8:
                continue
            uses, present = list(past.uses()), outputs[carried[str(past.name)]]
            past.type = ir.TensorType(F32)
            editor.set_insertion_point(graph[0])
            quantized = editor.op("QuantizeLinear", editor.op("Div", past, scales), np.float32(1), np.int8(0))
            for consumer, index in uses:
                consumer.replace_input_with(index, quantized)
            editor.set_insertion_point(None)
            dequantized = editor.op("Mul", editor.op("Cast", present, to=int(F32)), scales)
            dequantized.type, dequantized.shape = ir.TensorType(F32), present.shape
            graph.outputs[graph.outputs.index(present)] = dequantized
            present.name, dequantized.name = dequantized.name, present.name
    editor.sort_and_remove_dead_values()
    return model
