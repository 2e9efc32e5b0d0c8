import numpy as np
import pytest
from encoder_decoders import build_decoder as merged_decoder
from graphs import (
    Graph,
    assert_close,
    build_decoder,
    build_encoder,
    count_ops,
    make_random_feed,
    make_token_feed,
    run_model,
)

import onnxweld


def get_names(values):
    return [value.name for value in values]


def build_dual_encoder():
    graph = Graph()
    text, image = (graph.Tanh(graph.input(name, [name + "s", 8]) @ graph.weight(8, 8)) for name in ("text", "image"))
    graph.input("ignored", [1])
    return graph.model(logits=text @ image.transpose(1, 0), text_embeds=text, image_embeds=image)


def test_outputs_option_removes_dead_nodes_and_inputs():
    model, feed = build_dual_encoder(), make_random_feed(build_dual_encoder())
    result = onnxweld.optimize(model, outputs=["image_embeds"])
    assert (get_names(result.model.graph.input), get_names(result.model.graph.output)) == (
        ["image", "ignored"],
        ["image_embeds"],
    )
    assert count_ops(result.model) == {"MatMul": 1, "Tanh": 1} and len(result.model.graph.initializer) == 1
    assert result.report.narrowing == ("--outputs image_embeds",)
    assert_close(
        run_model(model, feed)[2], run_model(result.model, {name: feed[name] for name in ("image", "ignored")})[0]
    )


def test_outputs_option_removes_decoder_cache_outputs():
    model = build_decoder()
    result, feed = onnxweld.optimize(model, outputs="logits"), make_token_feed(model, past=3, padding="none")
    assert (get_names(result.model.graph.output), len(result.report.attention)) == (["logits"], 2)
    assert_close(run_model(model, feed)[0], *run_model(result.model, feed))


def test_outputs_option_removes_dead_nodes_in_branches():
    result = onnxweld.optimize(merged_decoder("merged"), outputs=["present.0.decoder.key"])
    assert not {"Softmax", "MultiHeadAttention"} & set(count_ops(result.model))
    assert result.report.verification.status == "passed"


def test_fixed_axis_folds_dependent_nodes():
    model = build_encoder()
    result, feed = onnxweld.optimize(model, dims={"sequence": 7}), make_token_feed(model, tokens=7)
    assert [x.type.tensor_type.shape.dim[1].dim_value for x in result.model.graph.input] == [7, 7]
    assert "Range" not in count_ops(result.model) and result.report.narrowing == ("--dim sequence=7",)
    np.testing.assert_allclose(run_model(result.model, feed), run_model(model, feed), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["embeds"]}, "no output 'embeds'; it has 'logits', 'text_embeds'"),
        ({"dims": {"height": 3}}, "named 'height'; the named axes are 'texts', 'images'"),
        ({"dims": {"texts": 0}}, "at least 1"),
    ],
)
def test_invalid_interface_options_raise(options, message):
    with pytest.raises(onnxweld.OnnxweldError, match=message):
        onnxweld.optimize(build_dual_encoder(), **options)
