"""Limits the cache of sliding-window layers to the window. Such a cache is a fixed-size buffer."""

from collections import Counter

import numpy as np
import onnx_ir as ir

from onnxweld.graph.nodes import INT32, get_attribute, get_input, get_op_name
from onnxweld.ops import GQA, get_operand, require_operand, set_operand
from onnxweld.rewrite.editor import Editor

WINDOW_SLACK = 16  # cache slots beyond a window, which make evictions rarer
WINDOWS_RULE = "window-cache"


def limit_cache_to_window(model: ir.Model, context_length: int | None) -> ir.Model:
    """Return a copy of `model` with windowed caches, or `model` itself if no layer benefits at `context_length`.

    GenAI supports one window size, so the most common is used.
    """
    window_counts = Counter(get_attribute(node, "local_window_size", 0) for node in _find_candidates(model))
    window = max((size for size in window_counts if size > 0), key=window_counts.__getitem__, default=0)
    if not window or (context_length and window + 3 * WINDOW_SLACK > context_length):
        return model
    editor = Editor(model.clone())
    editor.snapshot_nodes()
    for node in _find_candidates(editor.model):
        if get_attribute(node, "local_window_size") == window:
            editor.set_insertion_point(node)
            node.attributes["sliding_window_cache"] = ir.AttrInt64("sliding_window_cache", 1)
            set_operand(node, "seqlens_k", _emit_padded_seqlens(node, window, editor))
    editor.sort_and_remove_dead_values()
    return editor.model


def _emit_padded_seqlens(node: ir.Node, window: int, editor: Editor) -> ir.Value:
    """Emit a `seqlens_k` that counts a prompt's padding as tokens, since the kernel rejects a padded prompt.

    That is valid within the `window`, where nothing is evicted.
    """
    op = editor.op
    last_index = op("Sub", op("Cast", op("Gather", op("Shape", get_input(node)), 1), to=int(INT32)), np.int32(1))
    is_within_window = op("Cast", op("Less", last_index, np.int32(window)), to=int(INT32))
    return op("Max", require_operand(node, "seqlens_k"), op("Mul", last_index, is_within_window))


def _find_candidates(model: ir.Model) -> list[ir.Node]:
    return [
        node
        for node in model.graph
        if get_op_name(node) == GQA and get_operand(node, "past_key") and not get_operand(node, "attention_bias")
    ]
