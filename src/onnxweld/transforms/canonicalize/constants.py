"""Constant folding of shape arithmetic and tensors."""

import math
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxweld.graph.interpreter import EVALUABLE_OPS, evaluate_node
from onnxweld.graph.nodes import (
    FLOAT_DTYPES,
    Array,
    get_attribute,
    get_constant_tensor,
    get_input,
    get_inputs,
    get_op_name,
    get_sole_consumer,
)
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.rule import Patch, rule

MAX_GROWTH_BYTES = 16 << 10  # the most that one fold may add to the model size
MAX_EAGER_BYTES = 4 << 20  # folds with larger operands are deferred until the result is read
MAX_DEFERRED_FOLDS = 8  # the most folds that one read of a weight may trigger
_DEFERRED_COUNT_KEY, _TRANSPOSED_KEY = "deferred_folds", "transposed_once"
_NUMPY_COMPATIBLE_DTYPES = (FLOAT_DTYPES - {ir.DataType.BFLOAT16}) | {
    ir.DataType[name] for name in ("BOOL", "INT8", "INT16", "INT32", "INT64", "UINT8")
}
_INFALLIBLE_OPS = frozenset({"Add", "Cast", "Concat", "Mul", "Reshape", "Slice", "Split", "Squeeze", "Transpose"})


@rule("shape-arithmetic", None)
def fold_shape_arithmetic(node: ir.Node, builder: Builder) -> ir.Value | None:
    """Replace shape arithmetic by a constant, or by its canonical formula over the input dimensions."""
    inference, value = builder.inference, node.outputs[0]
    dims = inference.get_content(value) if len(node.outputs) == 1 else None
    if dims is None:
        return None
    dtype, shape = inference.get_dtype(value), inference.get_static_shape(value)
    if all(isinstance(dim, int) for dim in dims):
        return builder.emit_typed_constant(np.array(dims, np.int64).reshape(shape), dtype)
    has_untracked_consumer = any(
        inference.get_value_info(consumer.outputs[0]).content is None for consumer in value.consumers()
    )
    if len(shape) > 1 or not has_untracked_consumer:
        return None
    builder.find_equivalent_node(node)  # register the node, so that a formula that is already canonical is reused
    return builder.cast(builder.emit_shape(dims) if shape else builder.emit_size(dims[0]), dtype)


@rule("constant-folding", "Transpose")
def transpose_shared_weight(node: ir.Node, builder: Builder) -> ir.Value | None:
    """Fold one transposed copy of a weight that all consumers transpose, as both branches of a merged decoder do."""
    source, permutation = get_input(node), get_attribute(node, "perm")
    weight, consumers = get_constant_tensor(source), source.consumers()
    if weight is None or source.is_graph_output() or len(consumers) == 1 > source.meta.get(_TRANSPOSED_KEY, 0):
        return None
    if not all(
        get_op_name(consumer) == "Transpose" and get_attribute(consumer, "perm") == permutation
        for consumer in consumers
    ):
        return None
    source.meta[_TRANSPOSED_KEY] = 1
    shape = builder.inference.get_static_shape(node.outputs[0])
    return builder.emit_lazy_weight(
        (source, _TRANSPOSED_KEY), str(source.name), weight.dtype, shape, lambda: weight.numpy().transpose(permutation)
    )


@rule("constant-folding", EVALUABLE_OPS)
def fold_constants(node: ir.Node, builder: Builder) -> Patch | None:
    tensors = {
        value: input_tensor for value in get_inputs(node) if (input_tensor := get_constant_tensor(value)) is not None
    }
    if len(tensors) < len(set(get_inputs(node))):
        return None
    inference = builder.inference
    if not all(inference.get_dtype(value) in _NUMPY_COMPATIBLE_DTYPES for value in (*tensors, *node.outputs)):
        return None
    shapes = [inference.get_static_shape(value) for value in node.outputs]
    dtype = inference.get_dtype(node.outputs[0])
    freed_bytes = sum(
        input_tensor.nbytes
        for value, input_tensor in tensors.items()
        if get_sole_consumer(value) or len(value.uses()) == 1
    )
    if sum(map(math.prod, shapes)) * dtype.itemsize > freed_bytes + MAX_GROWTH_BYTES:
        return None
    operands = [None if value is None else tensors[value] for value in node.inputs]

    def compute_output(index: int) -> Array:
        arrays = [None if operand is None else np.asarray(operand.numpy()) for operand in operands]
        return evaluate_node(node, arrays, shapes)[index].astype(dtype.numpy(), copy=False)

    if sum(input_tensor.nbytes for input_tensor in tensors.values()) > MAX_EAGER_BYTES:
        deferred_count = 1 + sum(value.meta.get(_DEFERRED_COUNT_KEY, 0) for value in get_inputs(node))
        if get_op_name(node) not in _INFALLIBLE_OPS or deferred_count > MAX_DEFERRED_FOLDS:
            return None
        lazy_outputs = {
            value: builder.emit_lazy_weight(value, "folded", dtype, shapes[index], partial(compute_output, index))
            for index, value in enumerate(node.outputs)
        }
        for weight in lazy_outputs.values():
            weight.meta[_DEFERRED_COUNT_KEY] = deferred_count
        return Patch(lazy_outputs)
    try:
        return Patch(
            {value: builder.emit_constant(compute_output(i), "folded") for i, value in enumerate(node.outputs)}
        )
    except ValueError, IndexError:  # the node would fail at run time, but may be in a branch that never runs
        return None
