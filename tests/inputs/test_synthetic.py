"""Input synthesis from the graph, and verification when synthesis fails."""

import numpy as np
import onnx_ir as ir
import pytest
from graphs import MAX_POSITIONS, VOCABULARY_SIZE, WIDTH, Graph, add_gelu, build_decoder, build_encoder, create_session

import onnxweld
from onnxweld.evaluate.verify.difference import compute_relative_error
from onnxweld.inputs.synthetic import Case, create_synthesizer, make_synthetic_samples
from onnxweld.io.load import load_model


def synthesize_scenario(model, case):
    return create_synthesizer(load_model(model)).make_scenario(case)


def anonymize_inputs(model):
    """Rename the inputs of `model`, so that no name reveals a role."""
    loaded = load_model(model)
    for index, value in enumerate(loaded.graph.inputs):
        value.name = f"input{index}"
    return ir.to_proto(loaded)


def test_ids_are_in_range_and_masks_are_padded_on_both_sides():
    [feed] = synthesize_scenario(anonymize_inputs(build_encoder()), Case(3, 40, "mixed")).feeds

    assert (feed["input0"].min(), feed["input0"].max()) == (0, VOCABULARY_SIZE - 1)
    unpadded, right, left = feed["input1"]
    assert unpadded.all()
    assert (right[0], right[-1], left[0], left[-1]) == (1, 0, 0, 1)


def test_decoder_scenario_carries_cache_and_extends_mask():
    decode_scenario = synthesize_scenario(
        anonymize_inputs(build_decoder(layers=1)), Case(2, 6, "holes", past=5, steps=(1, 3))
    )

    assert decode_scenario.carried == {"input3": "present.0.key", "input4": "present.0.value"}
    assert [feed["input0"].shape[1] for feed in decode_scenario.feeds] == [6, 1, 3]
    assert [feed["input1"].shape[1] for feed in decode_scenario.feeds] == [11, 12, 15]
    np.testing.assert_array_equal(decode_scenario.feeds[2]["input1"][:, :11], decode_scenario.feeds[0]["input1"])


def test_cache_is_detected_when_axes_share_one_name():
    model = build_decoder(layers=1)
    for value in model.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in ("past", "total"):
                dim.dim_param = "sequence"

    verification = onnxweld.optimize(model).report.verification

    assert (verification.status, verification.notes) == ("passed", ())
    assert verification.runs == onnxweld.optimize(build_decoder(layers=1)).report.verification.runs


def test_image_size_matches_position_table():
    graph = Graph()
    patches = graph.Conv(
        graph.input("pixels", ["batch", "channels", "height", "width"]), graph.weight(8, 3, 16, 16), strides=[16, 16]
    )
    model = graph.model(y=patches.reshape(0, 8, -1) + graph.weight(8, 49))

    [feed] = synthesize_scenario(model, Case(2, 7)).feeds

    assert feed["pixels"].shape == (2, 3, 112, 112)
    assert create_session(model).run(None, feed)[0].shape == (2, 8, 49)


def build_dynamic_reshape():
    graph = Graph()
    return graph.model(y=add_gelu(graph, graph.Reshape(graph.input("x", [6]), graph.input("target", [2], np.int64))))


def test_unsynthesizable_input_is_named_in_note():
    verification = onnxweld.optimize(build_dynamic_reshape()).report.verification

    assert verification.status == "not verified"
    assert "'target'" in verification.notes[0]
    assert "--samples" in verification.notes[0]


def test_samples_replace_unsynthesizable_input(tmp_path):
    np.savez(tmp_path / "real.npz", x=np.arange(6), target=[2, 3])

    verification = onnxweld.optimize(build_dynamic_reshape(), samples=tmp_path / "real.npz").report.verification

    assert (verification.status, verification.inputs) == ("passed", "real.npz")


def test_samples_rejected_by_original_raise_error(tmp_path):
    ids = np.zeros((1, MAX_POSITIONS + 1), np.int64)
    np.savez(tmp_path / "long.npz", input_ids=ids, attention_mask=ids + 1)

    with pytest.raises(onnxweld.OnnxweldError, match=r"the original does not run on long\.npz"):
        onnxweld.optimize(build_encoder(), samples=tmp_path / "long.npz")


def test_unknown_operator_is_preserved_and_rewrites_are_checked():
    graph = Graph()
    model = graph.model(y=graph.op("Mystery", add_gelu(graph, graph.input("x", ["batch", WIDTH])), domain="elsewhere"))

    result = onnxweld.optimize(model)

    assert [node.op_type for node in result.model.graph.node] == ["Gelu", "Mystery", "Identity"]
    verification = result.report.verification
    assert (verification.status, verification.rewrites_checked) == ("not verified", 1)
    assert "Mystery" in verification.notes[0]


@pytest.mark.parametrize("location", ["input", "inside"])
def test_graph_exceeding_memory_limit_is_not_verified(location):
    graph = Graph()
    x = graph.input("x", [60_000, 60_000]) if location == "input" else graph.input("x", [1]).expand(60_000, 60_000)

    assert onnxweld.optimize(graph.model(y=graph.ReduceMax(graph.Relu(x)))).report.verification.status == "not verified"


def test_random_operators_are_seeded_only_during_verification():
    graph = Graph()
    x = graph.input("x", ["batch", WIDTH])
    result = onnxweld.optimize(graph.model(y=add_gelu(graph, x + graph.RandomNormalLike(x))))

    assert result.report.verification.status == "passed"
    assert not any(attribute.name == "seed" for node in result.model.graph.node for attribute in node.attribute)


@pytest.mark.parametrize(
    ("expected", "actual", "error"),
    [
        ([2.0, 4.0], [2.0, 3.0], 0.25),
        ([1.0, 1.0], [1.0, np.nan], np.inf),
        ([1.0, np.nan], [1.0, 5.0], 0),
        ([1.0, -np.inf], [1.0, 0.0], np.inf),
        ([1.0, -3e38], [2.0, -3e38], 1),
        ([1, 2], [1, 3], np.inf),
        ([1.0], [1.0, 1.0], np.inf),
    ],
)
def test_relative_error_handles_non_finite_and_mismatched_values(expected, actual, error):
    assert compute_relative_error(np.array(expected), np.array(actual)) == error


@pytest.mark.parametrize("batch", ["batch", 1])
def test_synthetic_token_ids_have_eight_distinct_rows(batch):
    graph = Graph()
    model = graph.model(y=graph.Gather(graph.weight(50, 8), graph.input("ids", [batch, 16], np.int64)))

    feeds = make_synthetic_samples(create_synthesizer(load_model(model))).feeds

    assert len({tuple(row) for feed in feeds for row in feed["ids"]}) >= 8


def build_unet(level_count):
    graph = Graph()
    x = graph.input("sample", ["batch", 4, "height", "width"])
    context = graph.input("context", ["batch", "tokens", 4])
    skips = []
    for _ in range(level_count):
        skips.append(x)
        x = graph.Conv(x, graph.weight(4, 4, 3, 3), strides=[2, 2], pads=[1] * 4)
    weights = graph.Softmax(graph.MatMul(context, x.reshape(0, 4, -1)), axis=1)
    x = x + graph.Reshape(graph.MatMul(graph.Transpose(context, perm=[0, 2, 1]), weights), graph.Shape(x))
    for skip in reversed(skips):
        upsampled = graph.Resize(x, None, np.array([1, 1, 2, 2], np.float32))
        x = graph.Conv(graph.Concat(upsampled, skip, axis=1), graph.weight(4, 8, 3, 3), pads=[1] * 4)
    return graph.model(y=add_gelu(graph, x))


@pytest.mark.parametrize("level_count", [3, 5])
def test_unet_latent_matches_skip_connections(level_count):
    assert onnxweld.optimize(build_unet(level_count)).report.verification.status == "passed"


def test_position_table_takes_precedence_over_stride_alignment():
    graph = Graph()
    pixels = graph.input("pixels", ["batch", 3, "height", "width"])
    patches = graph.Conv(pixels, graph.weight(4, 3, 4, 4), strides=[4, 4]) + graph.weight(4, 5, 5)
    reduced = graph.Conv(patches, graph.weight(4, 4, 1, 1), strides=[2, 2])
    model = graph.model(y=graph.Resize(reduced, None, np.array([1, 1, 2, 2], np.float32)))

    [feed] = synthesize_scenario(model, Case(2, 7)).feeds

    assert create_session(model).run(None, feed)[0].shape == (2, 4, 6, 6)
