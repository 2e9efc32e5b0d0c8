"""Replaces static reads of ONNX sequences by tensor operators, which the recognizers can match."""

import onnx_ir as ir

from onnxweld.analysis.sequences import (
    MAX_LENGTH,
    Chunk,
    Element,
    count_chunks,
    get_chunk_size,
    get_split_axis,
    has_size_vector,
    is_axis_removed,
    resolve_element,
    resolve_elements,
)
from onnxweld.graph.nodes import INT64, get_attribute, get_input, get_producer
from onnxweld.graph.refusal import RefusalError
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.rule import rule


@rule("split", "SequenceAt")
def inline_sequence_element(node: ir.Node, builder: Builder) -> ir.Value:
    return _emit_element(resolve_element(node, builder.inference), builder)


@rule("split", "ConcatFromSequence")
def convert_sequence_concat(node: ir.Node, builder: Builder) -> ir.Value | None:
    axis = get_attribute(node, "axis")
    tensors = [_emit_element(element, builder) for element in resolve_elements(get_input(node), builder.inference)]
    if get_attribute(node, "new_axis", 0):
        tensors = [builder.unsqueeze(value, axis) for value in tensors]
    return builder.concat(tensors, axis) if tensors else None


@rule("split", "SequenceLength")
def fold_sequence_length(node: ir.Node, builder: Builder) -> ir.Value:
    split, inference = get_producer(get_input(node), "SplitToSequence"), builder.inference
    return builder.emit_size(
        count_chunks(split, inference) if split else len(resolve_elements(get_input(node), inference))
    )


def _emit_element(element: Element, builder: Builder) -> ir.Value:
    if isinstance(element, ir.Value):
        return element
    axis = get_split_axis(element.split, builder.inference)
    value = _emit_chunk(element, axis, builder)
    return builder.squeeze(value, axis) if is_axis_removed(element.split, builder.inference) else value


def _emit_chunk(chunk: Chunk, axis: int, builder: Builder) -> ir.Value:
    """Emit `chunk` with its split axis. The builder deduplicates nodes, so all chunks share one Split."""
    inference, split, index = builder.inference, chunk.split, chunk.index
    source, count = get_input(split), count_chunks(split, inference)
    if has_size_vector(split, inference):
        assert isinstance(count, int) and isinstance(index, int)
        if split.graph is not builder.graph:  # a loop body would copy every chunk in every iteration
            raise RefusalError(split, "a read in the graph of the split", "a read in a subgraph")
        sizes = [size for size in inference.get_content(get_input(split, 1)) or () if isinstance(size, int)]
        if len(sizes) == count:
            return builder.split(source, axis, sizes)[index]
        if builder.opset < 13:
            raise RefusalError(split, "static sizes before opset 13", "dynamic sizes")
        return builder.emit_multi_output("Split", count, source, builder.cast(get_input(split, 1), INT64), axis=axis)[
            index
        ]
    chunk_size, axis_size = get_chunk_size(split, inference), inference.get_shape(source)[axis]
    is_enumerable = split.graph is builder.graph and isinstance(count, int) and count <= MAX_LENGTH
    if is_enumerable and isinstance(chunk_size, int) and isinstance(axis_size, int) and isinstance(index, int):
        sizes = [min(chunk_size, axis_size - start) for start in range(0, axis_size, chunk_size)]
        return builder.split(source, axis, sizes)[index]
    return builder.slice(source, axis, index * chunk_size, (index + 1) * chunk_size)
