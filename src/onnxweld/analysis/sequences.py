"""Resolves the elements of ONNX sequences whose construction is known statically."""

from dataclasses import dataclass

import onnx_ir as ir

from onnxweld.algebra.dims import Dim
from onnxweld.graph.nodes import get_attribute, get_input, get_inputs, get_op_name, get_producer
from onnxweld.graph.refusal import RefusalError
from onnxweld.ops import get_operand
from onnxweld.ops.value_info import ShapeContext

MAX_LENGTH = 256  # longer sequences are not enumerated


@dataclass(frozen=True)
class Chunk:
    """The element at `index` of the output of the SplitToSequence node `split`."""

    split: ir.Node
    index: Dim


type Element = ir.Value | Chunk


def get_split_axis(split: ir.Node, context: ShapeContext) -> int:
    axis: int = get_attribute(split, "axis", 0)
    return axis % context.get_rank(get_input(split))


def has_size_vector(split: ir.Node, context: ShapeContext) -> bool:
    """Return whether the SplitToSequence node `split` has one size per chunk, rather than one for all chunks."""
    sizes = get_operand(split, "split")
    return sizes is not None and context.get_rank(sizes) > 0


def is_axis_removed(split: ir.Node, context: ShapeContext) -> bool:
    """Return whether the chunks lack the split axis.

    ONNX ignores `keepdims` if `split` is present. ONNX Runtime also applies it to a scalar `split`, and PyTorch
    exports `unbind` in that form.
    """
    return not get_attribute(split, "keepdims", 1) and not has_size_vector(split, context)


def get_chunk_size(split: ir.Node, context: ShapeContext) -> Dim:
    """Return the size of every chunk but the last, for a SplitToSequence node without a size vector."""
    sizes = get_operand(split, "split")
    content = [1] if sizes is None else context.get_content(sizes)
    if not content or not context.shape_env.is_at_most(0, content[0]) or content[0] == 0:
        raise RefusalError(split, "a chunk size that is inferred and positive", "another chunk size")
    if is_axis_removed(split, context) and content[0] != 1:
        raise RefusalError(split, "a chunk size of 1 with keepdims=0", "another chunk size")
    return content[0]


def count_chunks(split: ir.Node, context: ShapeContext) -> Dim:
    if has_size_vector(split, context):
        return context.get_static_size(get_input(split, 1), 0)
    chunk_size = get_chunk_size(split, context)
    return context.shape_env.floor_divide(
        context.get_shape(get_input(split))[get_split_axis(split, context)] + chunk_size - 1, chunk_size
    )


def infer_element_shape(element: Element, context: ShapeContext) -> list[Dim | None]:
    if isinstance(element, ir.Value):
        return list(context.get_shape(element))
    split, index = element.split, element.index
    if has_size_vector(split, context):
        assert isinstance(index, int)
        return infer_chunk_shape(split, context.get_vector_elements(get_input(split, 1))[index], context)
    chunk_size, axis_size = (
        get_chunk_size(split, context),
        context.get_shape(get_input(split))[get_split_axis(split, context)],
    )
    end = context.shape_env.get_minimum((index + 1) * chunk_size, axis_size)
    return infer_chunk_shape(split, 1 if chunk_size == 1 else end - index * chunk_size, context)


def infer_chunk_shape(split: ir.Node, size: Dim | None, context: ShapeContext) -> list[Dim | None]:
    """Return the shape of a chunk of `split` that has `size` elements on the split axis."""
    shape, axis = context.get_shape(get_input(split)), get_split_axis(split, context)
    return [*shape[:axis], *([] if is_axis_removed(split, context) else [size]), *shape[axis + 1 :]]


def get_source_tensor(element: Element) -> ir.Value:
    return element if isinstance(element, ir.Value) else get_input(element.split)


def resolve_elements(sequence: ir.Value, context: ShapeContext) -> list[Element]:
    """Return all elements of `sequence`. Raise `RefusalError` unless their count and order are static."""
    edits: list[ir.Node] = []
    while edit := get_producer(sequence, "Identity", "SequenceErase", "SequenceInsert"):
        edits.append(edit)
        sequence = get_input(edit)
    elements: list[Element]
    if node := get_producer(sequence, "SequenceConstruct", "SequenceEmpty"):
        elements = list(get_inputs(node))
    elif node := get_producer(sequence, "SplitToSequence"):
        count = count_chunks(node, context)
        if not isinstance(count, int) or count > MAX_LENGTH:
            raise RefusalError(
                node, f"a static count of at most {MAX_LENGTH} chunks", context.shape_env.describe_dim(count)
            )
        elements = [Chunk(node, index) for index in range(count)]
    else:
        raise RefusalError(sequence, "a sequence that is constructed or split from tensors", "another producer")
    for edit in reversed(edits):
        length = len(elements)
        if get_op_name(edit) == "SequenceInsert":
            elements.insert(
                _get_position(edit, context, range(-length, length + 1), default=length), get_input(edit, 1)
            )
        elif get_op_name(edit) == "SequenceErase":
            del elements[_get_position(edit, context, range(-length, length), default=-1)]
    return elements


def resolve_element(node: ir.Node, context: ShapeContext) -> Element:
    """Return the element that the SequenceAt `node` reads. Raise `RefusalError` unless its position is static."""
    split = get_producer(get_input(node), "SplitToSequence")
    if split is None:
        elements = resolve_elements(get_input(node), context)
        return elements[_get_position(node, context, range(-len(elements), len(elements)))]
    count = count_chunks(split, context)
    position = _get_position(node, context, range(-count, count) if isinstance(count, int) else None)
    return Chunk(split, position if position >= 0 else count + position)


def _get_position(node: ir.Node, context: ShapeContext, valid_range: range | None, default: int | None = None) -> int:
    """Return the static `position` operand of `node`, or `default` if it is absent."""
    value = get_operand(node, "position")
    match [default] if value is None else context.get_content(value):
        case [int(position)] if valid_range is None or position in valid_range:
            return position
    raise RefusalError(node, "a static position within the sequence", "a dynamic or out-of-range position")
