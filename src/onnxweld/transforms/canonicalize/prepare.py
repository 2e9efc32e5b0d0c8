"""Preprocessing before any rule: inlines functions, lifts constants to initializers and deduplicates them."""

import math
from collections import defaultdict
from collections.abc import Hashable

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from onnxweld.graph.nodes import get_constant_tensor, is_used, iter_subgraphs
from onnxweld.rewrite.editor import MAX_SHARED_BY_CONTENT, Editor, make_content_key

_CHUNK_BYTES = 1 << 22


def flatten_model(model: ir.Model) -> None:
    """Inline the functions of `model`, remove dead nodes, and move all constants to the main graph's initializers."""
    if model.ir_version < 4:  # IR version 3 requires every initializer to be listed as an input
        common.RemoveInitializersFromInputsPass()(model)
        model.ir_version = 4
    if model.functions:
        common.InlinePass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    _drop_dead_nodes(model.graph)
    if any(True for node in model.graph for _ in iter_subgraphs(node)):
        # Rules move values between scopes, where a shadowed name would clash.
        omitted = [value for node in model.graph.all_nodes() for value in node.outputs if not value.name]
        common.NameFixPass()(model)
        for value in omitted:
            value.name = ""
        common.LiftSubgraphInitializersToMainGraphPass()(model)
        _make_graph_names_unique(model)


def deduplicate_small_constants(editor: Editor) -> None:
    """Deduplicate small initializers only, since a weight may be a lazy tensor that is slow to evaluate."""
    deduplicate_constants(editor, MAX_SHARED_BY_CONTENT)


def deduplicate_constants(editor: Editor, max_size: float = math.inf) -> None:
    """Deduplicate the initializers that have at most `max_size` elements."""
    candidates: dict[Hashable, list[ir.Value]] = defaultdict(list)
    for value in list(editor.model.graph.initializers.values()):
        initializer = get_constant_tensor(value)
        if (
            initializer is None
            or initializer.dtype == ir.DataType.STRING
            or value.is_graph_output()
            or initializer.size > max_size
        ):
            continue
        array = np.asarray(initializer.numpy())
        bucket = candidates[array.shape, make_content_key(array.ravel()[:MAX_SHARED_BY_CONTENT])]
        is_small = array.size <= MAX_SHARED_BY_CONTENT
        if duplicate := next((other for other in bucket if is_small or _has_equal_bytes(other, value)), None):
            editor.replace_value(value, duplicate)
        elif len(bucket) < 8:  # avoids quadratic comparisons of tensors with an equal prefix
            bucket.append(value)
            if is_small:
                editor.register_constant(value, array)
    editor.sort_and_remove_dead_values()


def _make_graph_names_unique(model: ir.Model) -> None:
    """Make the graph names unique, since an assumption refers to its graph by name."""
    used_names = set()
    for index, graph in enumerate(model.graphs()):
        if graph.name in used_names:
            graph.name = f"{graph.name}_{index}"
        used_names.add(graph.name)


def _drop_dead_nodes(graph: ir.Graph) -> None:
    """Remove dead nodes. Unused outputs of live nodes remain, since declaring them changes what some kernels do."""
    for node in reversed(list(graph)):
        is_dead = not any(map(is_used, node.outputs))
        for body in iter_subgraphs(node):
            if is_dead:
                body.outputs.clear()
            _drop_dead_nodes(body)
        if is_dead:
            graph.remove(node, safe=True)


def _has_equal_bytes(left: ir.Value, right: ir.Value) -> bool:
    left_bytes, right_bytes = (np.asarray(value.const_value).ravel().view(np.uint8) for value in (left, right))
    return all(
        np.array_equal(left_bytes[start : start + _CHUNK_BYTES], right_bytes[start : start + _CHUNK_BYTES])
        for start in range(0, left_bytes.size, _CHUNK_BYTES)
    )
