"""Runs a processor of transformers, and maps its arrays to a model's inputs."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxweld.errors import OnnxweldError, get_first_line
from onnxweld.graph.nodes import FLOAT_DTYPES, Array, Feed
from onnxweld.inputs.token_feeds import cast_to_input, get_required_inputs, get_static_size

Processor = Callable[[Any], Mapping[str, Array]]  # maps one image or audio clip to arrays with a batch size of 1


def run_processor(processor: Any, sample: Any, **arguments: Any) -> Mapping[str, Array]:
    try:
        return {name: np.asarray(x) for name, x in processor(sample, return_tensors="np", **arguments).items()}
    except Exception as error:  # the library raises nothing narrower
        raise OnnxweldError(f"the model's processor fails on a sample: {get_first_line(error)}") from error


def convert_to_feed(arrays: Mapping[str, Array], model: ir.Model, origin: str) -> Feed:
    """Map `arrays` to the inputs of `model` by name. If the model has only one float input, its name may differ."""
    inputs = {str(value.name): value for value in get_required_inputs(model)}
    main_name = max(arrays, key=lambda name: arrays[name].dtype.kind == "f")
    float_names = [name for name, value in inputs.items() if value.dtype in FLOAT_DTYPES]
    if main_name not in inputs and len(float_names) != 1:
        raise OnnxweldError(f"the model has no input {main_name!r}, which {origin} would fill; pass an .npz file")
    feed = {}
    for name, array in {**arrays, (main_name if main_name in inputs else float_names[0]): arrays[main_name]}.items():
        if name in inputs:
            sizes = [get_static_size(inputs[name], axis) or size for axis, size in enumerate(array.shape)]
            is_all_ones_mask = name != main_name and array.dtype.kind in "biu" and array.all()  # valid at any size
            array = np.ones(sizes, array.dtype) if is_all_ones_mask else np.repeat(array, sizes[0], axis=0)
            feed[name] = cast_to_input(array, inputs[name], f"{name!r} from {origin}")
    return feed
