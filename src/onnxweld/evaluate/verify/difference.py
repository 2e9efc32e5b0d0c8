"""The relative error between two outputs, and the tolerance for it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.inference import Inference
from onnxweld.analysis.signature import OutputRole, Signature
from onnxweld.analysis.views import MOVEMENT_OPS
from onnxweld.evaluate.metrics import is_suppressed
from onnxweld.graph.nodes import (
    F16,
    FLOAT_DTYPES,
    Array,
    Feed,
    get_all_inputs,
    get_attribute,
    get_constant_tensor,
    get_inputs,
    get_op_name,
    iter_subgraphs,
)
from onnxweld.io.metadata import MAY_MASK_WHOLE_ROWS
from onnxweld.ops import GQA, get_definition, get_operand

FLOAT32_TOLERANCE = 1e-4
_TOLERANCES = {F16: 1e-2, ir.DataType.BFLOAT16: 5e-2}
# Rounding to 8 bits turns a last-bit difference into a full quantization step.
_QUANTIZED_TOLERANCE = 5e-2
_SATURATION_THRESHOLD = 1e30
_OUTLIER_RATIO = 50  # times the median magnitude
_MEDIAN_SAMPLE_SIZE = 1 << 16  # elements from which the median is estimated


def get_output_tolerances(inference: Inference) -> dict[str, float]:
    """Return the tolerance of each output, which the coarsest dtype among its upstream activations determines."""
    tolerances = get_value_tolerances(list(inference.graph.all_nodes()), inference.graph.inputs, inference)
    return {str(value.name): tolerances.get(value, FLOAT32_TOLERANCE) for value in inference.graph.outputs}


def get_value_tolerances(
    nodes: Sequence[ir.Node], inputs: Iterable[ir.Value], inference: Inference
) -> dict[ir.Value, float]:
    """Return the tolerance of each activation. Masks, sizes and weights have none: they are equal in both models."""
    tolerances = {value: FLOAT32_TOLERANCE for value in inputs if inference.get_value_info(value).dtype in FLOAT_DTYPES}
    for node in _iter_subgraphs_first(nodes):
        inherited = [
            tolerances[x]
            for x in get_all_inputs(node) + [y for body in iter_subgraphs(node) for y in body.outputs]
            if x in tolerances
        ]
        reads_table = bool(get_definition(node).lookups) and any(
            get_constant_tensor(x) and x.dtype in FLOAT_DTYPES for x in get_inputs(node)
        )
        if get_op_name(node) in ("Shape", "Size") or not (inherited or reads_table or node.domain):
            continue
        tolerance = max(inherited, default=FLOAT32_TOLERANCE)
        if get_definition(node).quantizes_activations or get_operand(node, "k_scale"):
            tolerance = max(tolerance, _QUANTIZED_TOLERANCE)
        for value in node.outputs:
            dtype = None if get_op_name(node) in MOVEMENT_OPS else inference.get_value_info(value).dtype
            tolerances[value] = max(tolerance, _TOLERANCES.get(dtype, 0) if dtype else 0)
    return tolerances


def _iter_subgraphs_first(nodes: Sequence[ir.Node]) -> Iterator[ir.Node]:
    for node in nodes:
        if node.graph is nodes[0].graph:
            for body in iter_subgraphs(node):
                yield from _iter_subgraphs_first(list(body))
            yield node


def compute_relative_error(expected: Any, actual: Any, where: Array | None = None, *, per_row: bool = False) -> float:
    """Return the largest difference relative to the peak magnitude of `expected`, with outliers capped.

    An outlier is compared relative to its own magnitude. Outside `where`, finite elements only have to stay finite.
    With `per_row`, the peak is taken along the last axis.
    """
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        return max(map(compute_relative_error, expected, actual, strict=True), default=0.0)
    if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray):
        return 0.0 if type(expected) is type(actual) and expected == actual else np.inf
    if expected.shape != actual.shape:
        return np.inf if expected.size or actual.size else 0.0
    if expected.dtype.kind in "biuOSU":
        return 0.0 if np.all((expected == actual) | (where is not None and ~where)) else np.inf
    compute_dtype = np.float64 if expected.dtype == np.float64 else np.float32
    expected, actual = expected.astype(compute_dtype, copy=False), actual.astype(compute_dtype, copy=False)
    if (np.isfinite(expected) & ~np.isfinite(actual)).any():
        return np.inf
    compared, magnitudes = ~np.isnan(expected) & (True if where is None else where), np.abs(expected)
    finite = compared & (magnitudes < _SATURATION_THRESHOLD)
    with np.errstate(all="ignore"):
        if not np.isclose(actual[compared & ~finite], expected[compared & ~finite], rtol=FLOAT32_TOLERANCE).all():
            return np.inf
        unsuppressed = finite & ~is_suppressed(expected)
        scale = magnitudes.max(-1 if per_row else None, where=unsuppressed, initial=1e-9, keepdims=True)
        return float(
            (
                np.abs(expected - actual)
                / np.maximum(magnitudes, np.minimum(scale, _compute_outlier_threshold(magnitudes[unsuppressed])))
            ).max(where=finite, initial=0)
        )


def _compute_outlier_threshold(magnitudes: Array) -> float:
    sample = magnitudes[:: magnitudes.size // _MEDIAN_SAMPLE_SIZE | 1]
    sample = sample[sample > 0]
    return max(_OUTLIER_RATIO * float(np.median(sample)), 1e-9) if sample.size else np.inf


def may_have_masked_rows(model: ir.Model) -> bool:
    """Return whether padding can mask every key of a query in `model`, judging by its attention kernels alone."""
    return any(
        get_operand(node, "attention_bias") is not None
        or get_attribute(node, "unidirectional", 0)
        or (get_op_name(node) == GQA and get_attribute(node, "causal", 1))
        or node.doc_string == MAY_MASK_WHOLE_ROWS
        for node in model.graph.all_nodes()
    )


def get_defined_mask(signature: Signature, output: str, shape: Sequence[int], feed: Feed) -> Array:
    """Return a mask of the elements of `output` that cannot depend on a query whose keys are all masked."""
    description, mask = signature.outputs[output], signature.get_output_mask(output, shape, feed)
    if description.batch_axis is None or len(shape) != description.rank:
        return mask
    for name in signature.padding_inputs:
        token_mask = signature.get_token_mask(name, feed)
        if token_mask.size and len(token_mask) in (1, shape[description.batch_axis]):
            # A pooled output may read the first token, which left padding leaves with no key.
            defined_rows = (
                token_mask[:, 0]
                if description.token_axis is None and description.role is not OutputRole.LOGITS
                else token_mask.any(axis=1)
            )
            mask = mask & np.expand_dims(
                defined_rows, tuple(axis for axis in range(len(shape)) if axis != description.batch_axis)
            )
    return mask
