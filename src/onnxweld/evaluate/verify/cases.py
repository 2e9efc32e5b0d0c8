"""The synthetic cases on which two models are compared."""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnxweld.analysis.signature.padding import get_uniform_value
from onnxweld.graph.nodes import find_ancestors, get_attribute, get_inputs, get_op_name, get_producer
from onnxweld.inputs.synthetic import Case

_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Trilu")
_PAST_THRESHOLD = 9  # tokens
_WINDOW_SIZES = range(8, 4097)  # the standard cases exceed smaller ones
_TABLE_WINDOW = 256  # the usual window of a mask that is stored as a table
_MAX_WINDOW_COUNT = 3


def make_standard_cases(candidate: ir.Model, *, right_padding: bool) -> list[Case]:
    """Return cases with batches, padding and decode steps. The first is a single unpadded row."""
    if not right_padding:
        padded = [Case(3, 13, "mixed", steps=(1, 3, 1)), Case(2, 6, "holes", 5, (1,))]
        return [Case(1, 7, steps=(1, 1)), *padded, Case(3, 6, "empty")]
    # The cache then holds real tokens only, so a window is counted differently once it reaches the padding.
    step_count = min([2, *(size - 5 for size in _find_kernel_windows(candidate))])
    return [Case(1, 7, steps=(1, 3, 1)), Case(3, 13, "right"), Case(3, 5, "right", steps=(1,) * step_count)]


def make_long_cases(threshold: int, *, right_padding: bool) -> list[Case]:
    """Return cases that take the branches for more than `threshold` tokens."""
    tokens = threshold + _PAST_THRESHOLD
    if right_padding:
        return [Case(1, tokens), Case(2, tokens, "right")]
    return [Case(1, tokens), Case(2, tokens, "mixed"), Case(2, tokens, "holes")]


def make_window_cases(models: Iterable[ir.Model]) -> list[Case]:
    """Return cases that are longer than the attention windows of `models`."""
    sizes = {size for model in models for size in (*_find_kernel_windows(model), *_find_compared_sizes(model))}
    largest = sorted(size for size in sizes if size in _WINDOW_SIZES)[-_MAX_WINDOW_COUNT:]
    return [Case(1, size + _PAST_THRESHOLD, steps=(1,)) for size in sorted({*largest, _TABLE_WINDOW})]


def _find_kernel_windows(model: ir.Model) -> list[int]:
    return [size for node in model.graph.all_nodes() if (size := get_attribute(node, "local_window_size", 0)) > 0]


def _find_compared_sizes(model: ir.Model) -> Iterator[int]:
    """Yield the integer constants in the position arithmetic that leads to a comparison."""
    operands = [
        value for node in model.graph.all_nodes() if get_op_name(node) in _COMPARISONS for value in get_inputs(node)
    ]
    nodes = find_ancestors(operands, lambda value: get_producer(value, "Shape", "Size", "MatMul") is not None)
    for value in {*operands, *(value for node in nodes for value in get_inputs(node))}:
        if (size := get_uniform_value(value)) is not None and size.is_integer():
            yield abs(int(size))
