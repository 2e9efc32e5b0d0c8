import numpy as np
import onnx
import onnx_ir as ir
import pytest
from graphs import EXPORTS, LOWEST, VOCABULARY_SIZE, Graph, add_linear, build_decoder
from padded_models import PaddedModelSpec

import onnxweld
from onnxweld.analysis.inference import Inference
from onnxweld.analysis.signature import Ids, Lengths, OutputRole, PaddingMask, Past, Positions, State, derive_signature
from onnxweld.transforms.canonicalize.prepare import flatten_model


def get_model_signature(model):
    flatten_model(loaded := ir.from_proto(model))
    return derive_signature(Inference.from_model(loaded))


@pytest.mark.parametrize("optimized", [False, True])
def test_decoder_inputs_and_outputs_are_classified(optimized):
    signature = get_model_signature(
        onnxweld.optimize(build_decoder(1), verify=False).model if optimized else build_decoder(1)
    )
    ids, mask, positions, *pasts = signature.inputs.values()
    assert (ids, mask, positions) == (Ids(VOCABULARY_SIZE), PaddingMask(), Positions())
    assert [(type(x), x.present, x.axis) for x in pasts] == [(Past, f"present.0.{x}", 2) for x in ("key", "value")]
    roles = [(output.role, output.batch_axis, output.token_axis) for output in signature.outputs.values()]
    assert roles == [(OutputRole.LOGITS, 0, 1), (OutputRole.CACHE, 0, 2), (OutputRole.CACHE, 0, 2)]


@pytest.mark.parametrize(
    ("convention", "padding_input", "role"),
    [
        ("ones", "b", PaddingMask()),
        ("true is padding", "b", PaddingMask(real=0, padded=1)),
        ("additive, 4-D", "b", PaddingMask(real=0, padded=LOWEST)),
        ("lengths", "b", Lengths()),
        ("pad id 1", "a", Ids(VOCABULARY_SIZE, pad_id=1)),
    ],
)
def test_padding_convention_is_derived_from_attention(convention, padding_input, role):
    signature = get_model_signature(PaddedModelSpec(convention).build_model())
    assert (signature.inputs[padding_input], [sequence.padding for sequence in signature.sequences]) == (
        role,
        [padding_input],
    )


def test_time_major_axes_and_second_output_logits_are_detected():
    outputs = get_model_signature(PaddedModelSpec(is_time_major=True, has_logits=True).build_model()).outputs.values()
    assert [(x.role, x.batch_axis, x.token_axis) for x in outputs] == [
        (OutputRole.EMBEDDINGS, 1, 0),
        (OutputRole.LOGITS, 1, 0),
    ]


@pytest.mark.parametrize("is_attended", [False, True])
def test_past_records_whether_attention_reads_it(is_attended):
    graph = Graph()
    x = graph.input("x", ["batch", "tokens", 8])
    present = graph.Concat(graph.input("past", ["batch", "past_length", 8]), x, axis=1)
    y = graph.Softmax(graph.MatMul(x, present.transpose(0, 2, 1) * 0.5)) if is_attended else graph.Relu(present)
    assert get_model_signature(graph.model(y=y, present=present)).inputs["past"].is_attended == is_attended


def test_fixed_size_state_is_detected():
    graph = Graph()
    x = graph.Gather(graph.weight(VOCABULARY_SIZE, 8), graph.input("ids", ["batch", "tokens"], np.int64))
    state = graph.input("a", ["batch", 1, 8]) + x.mean(1)
    assert get_model_signature(graph.model(y=add_linear(graph, x + state, 8, VOCABULARY_SIZE), b=state)).inputs[
        "a"
    ] == State("b")


@pytest.mark.parametrize("name", ["bert", "bert_classifier", "gpt2", "gpt2_nopast", "llama", "t5_encoder"])
def test_exported_mask_is_assigned_to_input_ids(name):
    [sequence] = get_model_signature(onnx.load(EXPORTS / f"{name}.onnx")).sequences
    assert (sequence.input, sequence.padding) == ("input_ids", "attention_mask")
