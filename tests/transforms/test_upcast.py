from copy import deepcopy

import numpy as np
import onnx_ir as ir
import pytest
from graphs import Graph, assert_equivalent, build_encoder, count_ops, make_random_feed, make_token_feeds
from onnx import TensorProto, helper, numpy_helper

from onnxweld.config.specs import RewriteSpec
from onnxweld.graph.nodes import F16, F32
from onnxweld.ops import SDPA
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.driver import Driver
from onnxweld.targets import CPU
from onnxweld.transforms.schedule.phases import LOWERING, RECOGNITION
from onnxweld.transforms.upcast import has_fp16_weights, upcast_model


def make_builder(model):
    return Builder(model, RewriteSpec(), CPU)


def run_phases(model, phases):
    driver = Driver(make_builder(model))
    for phase in phases:
        phase.run(driver)
    assert not driver.failures


def test_upcast_after_recognition_computes_in_fp32_and_preserves_source_model():
    original = build_encoder(dtype=np.float16)
    recognized = ir.from_proto(deepcopy(original))
    run_phases(recognized, RECOGNITION)
    serialized, model = ir.to_proto(recognized), recognized.clone()
    upcast_model(make_builder(model))
    assert ir.to_proto(recognized) == serialized
    run_phases(model, RECOGNITION)
    attention_nodes = [node for node in model.graph if SDPA.endswith(f"::{node.op_type}")]
    assert [node.attributes["softmax_dtype"].value for node in attention_nodes] == [F32, F32]
    inference = make_builder(model).inference
    half_values = [
        value for node in model.graph for value in node.outputs if inference.get_value_info(value).dtype == F16
    ]
    assert half_values == list(model.graph.outputs) and not has_fp16_weights(model)
    run_phases(model, LOWERING)
    assert_equivalent(original, ir.to_proto(model), make_token_feeds(original))


def read_annotated_sequence(graph, x):
    sequence = graph.SequenceInsert(graph.SequenceEmpty(dtype=TensorProto.FLOAT16), x)
    graph.annotations = [helper.make_tensor_sequence_value_info(sequence, TensorProto.FLOAT16, None)]
    return [graph.SequenceAt(sequence, 0)]


HALF_ONE = numpy_helper.from_array(np.ones(1, np.float16))
HALF_GRAPHS = {
    "constant node": lambda graph, x: [x + graph.Constant(value=HALF_ONE)],
    "constant of shape": lambda graph, x: [x + graph.ConstantOfShape(graph.Shape(x), value=HALF_ONE)],
    "dtype attributes": lambda graph, x: [x + graph.EyeLike(x, dtype=TensorProto.FLOAT16) * x.size(0).cast(np.float16)],
    "initializer as output": lambda graph, x: [weight := graph.weight(4), x * weight],
    "consumed and repeated output": lambda graph, x: [x, x, x * 2.0],
    "annotated sequence": read_annotated_sequence,
}


@pytest.mark.parametrize("name", HALF_GRAPHS)
def test_upcast_preserves_interface_and_values(name):
    graph = Graph(dtype=np.float16)
    graph.annotations = []
    original = graph.model(*HALF_GRAPHS[name](graph, graph.input("x", [4, 4]) @ graph.weight(4, 4)))
    original.graph.value_info.extend(graph.annotations)
    for output in original.graph.output:  # the serializer declares the shape of an initializer
        if any(output.name == initializer.name for initializer in original.graph.initializer):
            output.type.tensor_type.shape.dim.add(dim_value=4)
    model = ir.from_proto(deepcopy(original))
    upcast_model(make_builder(model))
    assert not has_fp16_weights(model) and count_ops(ir.to_proto(model))["Cast"] >= 2
    assert_equivalent(original, ir.to_proto(model), [make_random_feed(original)])
