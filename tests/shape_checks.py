"""Compares inferred symbolic shapes with the shapes that the runtime produces."""

import numpy as np
import onnx
import onnx_ir as ir
from graphs import create_session

from onnxweld.algebra.dims import get_atoms
from onnxweld.analysis.inference import Inference
from onnxweld.transforms.canonicalize.prepare import flatten_model


def assert_inference_matches_runtime(model, feeds):
    """Assert every inferred type, shape and content on `feeds`. Return the fraction of fully inferred dimensions."""
    ir_model = ir.from_proto(onnx.load_from_string(model.SerializeToString()))
    flatten_model(ir_model)
    inference = Inference.from_model(ir_model)
    values = [value for node in ir_model.graph for value in node.outputs if value.name]
    instrumented = ir.to_proto(ir_model)
    output_names = {output.name for output in instrumented.graph.output}
    instrumented.graph.output.extend(onnx.ValueInfoProto(name=v.name) for v in values if v.name not in output_names)
    unknown_atoms = {
        name
        for name, symbol in inference.shape_env.symbols.items()
        if not symbol.is_input_axis and not symbol.definition
    }
    runner, is_inferred = create_session(instrumented), []
    for feed in feeds:
        arrays = feed | dict(
            zip((output.name for output in instrumented.graph.output), runner.run(None, feed), strict=True)
        )

        def get_atom_size(name, arrays=arrays):
            value, axis = inference.origins[name]
            return arrays[value.name].shape[axis]

        def evaluate(dims, get_atom_size=get_atom_size):
            return [inference.shape_env.evaluate(dim, get_atom_size) for dim in dims]

        for value in values:
            info, array = inference.get_value_info(value), arrays[value.name]
            assert info.dtype is None or np.dtype(info.dtype.numpy()) == array.dtype, value.producer()
            if info.shape is not None:
                assert evaluate(inference.get_shape(value)) == list(array.shape), value.producer()
                is_inferred += [unknown_atoms.isdisjoint(get_atoms(dim)) for dim in inference.get_shape(value)]
            if info.content is not None:
                assert evaluate(inference.get_content(value)) == array.ravel().tolist(), value.producer()
    return sum(is_inferred) / max(len(is_inferred), 1)
