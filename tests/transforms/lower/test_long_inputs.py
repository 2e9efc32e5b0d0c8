"""Band attention, all-ones masks and skipped padding on inputs of hundreds of tokens."""

import numpy as np
import pytest
from graphs import (
    assert_close,
    build_encoder,
    build_long_encoder,
    count_ops,
    make_token_feed,
    optimize_and_compare,
    run_model,
    select_unpadded_tokens,
)

import onnxweld
from onnxweld.transforms.lower import long_inputs


def make_feeds(model):
    shapes = [
        (1, 5, "none"),
        (2, 164, "right"),
        (1, 165, "none"),
        (2, 257, "none"),
        (3, 320, "left"),
        (2, 301, "holes"),
    ]
    return [make_token_feed(model, batch, tokens, padding=padding, seed=tokens) for batch, tokens, padding in shapes]


@pytest.mark.parametrize(("before", "after"), [(9, 9), (0, 70), (30, 1)])
def test_band_attention_is_computed_in_blocks(before, after):
    model = build_long_encoder("band", before, after)
    result = optimize_and_compare(model, make_feeds(model), where=select_unpadded_tokens)
    assert (result.ops["If"], result.report.rewrites["long-inputs"]) == (2, 2)


def test_band_attention_runs_without_quadratic_memory():
    model = build_long_encoder("band", layers=1)
    feed = make_token_feed(model, 1, 200_000)
    [states] = run_model(onnxweld.optimize(model, verify=False).model, feed)
    [expected_prefix] = run_model(model, {name: x[:, :100] for name, x in feed.items()})
    assert_close(expected_prefix[:, :90], states[:, :90])


@pytest.mark.parametrize("mask", ["padding", "causal"])
def test_all_ones_mask_is_dropped(mask):
    model = build_long_encoder(mask)
    result = optimize_and_compare(model, make_feeds(model), where=select_unpadded_tokens)
    unmasked = [x.g.node[-1] for node in result.model.graph.node for x in node.attribute if x.name == "then_branch"]
    assert len(unmasked) == 2
    assert not any(any(node.input[4:] if mask == "padding" else node.input[7:]) for node in unmasked)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (build_encoder(), {}),
        (build_long_encoder("bias"), {}),
        (build_long_encoder("band"), {"target": "cuda"}),
        (build_long_encoder("band"), {"dims": {"sequence": 100}}),
    ],
)
def test_ineligible_models_have_no_long_sequence_branch(model, options):
    assert not count_ops(onnxweld.optimize(model, verify=False, **options).model)["If"]


def test_verification_covers_long_sequence_branch(monkeypatch):
    emit_blocked = long_inputs._emit_blocked_attention
    monkeypatch.setattr(
        long_inputs,
        "_emit_blocked_attention",
        lambda sdpa, before, after, builder: emit_blocked(sdpa, before, after - 1, builder),
    )
    [rejection] = onnxweld.optimize(build_long_encoder("band", layers=1)).report.rejections
    assert rejection.rule == "long-inputs"


@pytest.mark.parametrize("mask", ["padding", "band", "bias", "causal"])
def test_padding_is_skipped_inside_attention(mask):
    model = build_long_encoder(mask)
    optimized = onnxweld.optimize(model, verify=False, skip_padding=True).model
    assert count_ops(optimized)["Loop"] == 2
    for feed in make_feeds(model):
        assert_close(
            run_model(model, feed)[0] * feed["attention_mask"][..., None].astype("f"), run_model(optimized, feed)[0]
        )


def test_fp16_model_uses_integer_kernels():
    model = build_encoder(dtype=np.float16)
    quantized = onnxweld.optimize(model, precision="int8", skip_padding=True, verify=False).model
    assert count_ops(quantized)["MatMulIntegerToFloat"] >= 8
    feed = make_token_feed(model, padding="none")
    [expected], [actual] = run_model(model, feed), run_model(quantized, feed)
    assert actual.dtype == np.float16
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)
