"""Static ranges for the feature maps that stay in uint8 between image convolutions."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.convolution import get_dense_geometry
from onnxweld.graph.nodes import Array, get_input, get_inputs, get_op_name, get_sole_consumer
from onnxweld.quantize.activations import ActivationQuantParams, StaticRange

_SMOOTHING_EXPONENT = 0.5  # below 1, so that channels with small calibration values get extra headroom
_MIN_RELATIVE_MAGNITUDE = 0.01  # of the largest channel
_HEADROOM = 1.1  # clipping would reduce the error on the calibration samples, but increase it on other images


def is_image_convolution(node: ir.Node | None) -> bool:
    geometry = get_dense_geometry(node) if node else None
    return geometry is not None and len(geometry.kernel_shape) > 1


def get_uint8_operands(node: ir.Node | None) -> list[ir.Value]:
    """Return the inputs of `node` if it can compute a uint8 output from uint8 inputs, and otherwise an empty list."""
    if node is None:
        return []
    is_pool = get_op_name(node) == "MaxPool" and len(node.outputs) == 1
    return get_inputs(node) if is_pool or get_op_name(node) in ("Add", "Relu") else []


def find_uint8_values(model: ir.Model) -> list[ir.Value]:
    """Return the inputs and outputs of image convolutions, and the values computable from those outputs in uint8."""
    values: dict[ir.Value, None] = {}
    uint8_outputs: set[ir.Value] = set()
    for node in model.graph:
        if is_image_convolution(node):
            values[get_input(node)] = None
        elif not get_uint8_operands(node) or not uint8_outputs.issuperset(get_uint8_operands(node)):
            continue
        uint8_outputs.add(node.outputs[0])
        values[node.outputs[0]] = None
    return list(values)


def compute_static_ranges(values: list[ir.Value], min_max_by_name: Mapping[str, Array]) -> dict[str, StaticRange]:
    """Return a range for each of `values` whose entry in `min_max_by_name`, [2, channels], is finite.

    Values that are connected by uint8 operators share their channel factors, as an Add of two of them requires.
    """
    values = [value for value in values if np.isfinite(min_max_by_name[str(value.name)]).all()]
    ranges: dict[str, StaticRange] = {}
    for component in _find_connected_components(values, min_max_by_name):
        extrema = {
            str(value.name): min_max_by_name[str(_find_range_source(value, component).name)] for value in component
        }
        magnitudes = [np.abs(min_max).max(axis=0) for min_max in extrema.values()]
        relative_magnitudes = np.max([magnitude / (magnitude.max() or 1) for magnitude in magnitudes], axis=0)
        factors = np.maximum(relative_magnitudes, _MIN_RELATIVE_MAGNITUDE) ** _SMOOTHING_EXPONENT
        for name, min_max in extrema.items():
            ranges[name] = StaticRange(factors, ActivationQuantParams.from_range(min_max / factors, _HEADROOM))
    return ranges


def _find_range_source(value: ir.Value, component: list[ir.Value]) -> ir.Value:
    """Follow `value` through sole Relu and MaxPool consumers, since its range need not cover what those discard."""
    while (
        (consumer := get_sole_consumer(value))
        and get_op_name(consumer) != "Add"
        and get_uint8_operands(consumer)
        and consumer.outputs[0] in component
    ):
        value = consumer.outputs[0]
    return value


def _find_connected_components(values: list[ir.Value], min_max_by_name: Mapping[str, Array]) -> list[list[ir.Value]]:
    """Partition `values`, joining each to those of its uint8 operands that have the same channel count."""
    components: dict[ir.Value, list[ir.Value]] = {}
    for value in values:
        channel_count = min_max_by_name[str(value.name)].shape[1]
        connected_values = [
            member
            for operand in get_uint8_operands(value.producer())
            if operand in components and min_max_by_name[str(operand.name)].shape[1] == channel_count
            for member in components[operand]
        ]
        component = list(dict.fromkeys([*connected_values, value]))
        components |= dict.fromkeys(component, component)
    return list({id(component): component for component in components.values()}.values())
