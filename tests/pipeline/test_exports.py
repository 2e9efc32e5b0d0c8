"""Optimizes real exports of tiny models, which exports/make.py writes."""

import onnx
import pytest
from graphs import (
    EXPORTS,
    assert_idempotent,
    make_random_feed,
    make_token_feeds,
    optimize_and_compare,
    select_unpadded_tokens,
)

PADDED, CAUSAL = "key padding", "causal + key padding"
EXPECTED = {  # each layer's mask, and other rules that must apply
    "bert": ([PADDED] * 2, {"embed-norm"}),
    "bert_classifier": ([PADDED] * 2, {"activation"}),
    "gpt2": ([CAUSAL] * 8, {"activation"}),
    "gpt2_nopast": ([CAUSAL] * 2, {"activation"}),
    "siglip_fp16": (["none"] * 2, {"activation"}),
    "t5_encoder": (["key padding + bias"] * 2, {"norm", "skip-norm"}),
    "llama": ([CAUSAL] * 2, {"norm", "rope", "activation", "pack-qkv"}),
    "gemma2": (["causal + window 8 + key padding", CAUSAL], {"norm", "rope", "activation"}),
    "gptneox": ([CAUSAL] * 2, {"rope", "activation"}),
}
REMAINING_OPS = {"gemma2": {"Tanh"}, "bert_classifier": {"Tanh"}}  # on the logits, and in the pooler


@pytest.mark.parametrize("path", sorted(EXPORTS.glob("*.onnx")), ids=lambda path: path.stem)
def test_export_is_fused_equivalent_and_idempotent(path):
    model, (masks, rules) = onnx.load(path), EXPECTED[path.stem]
    if path.stem == "siglip_fp16":
        result = optimize_and_compare(model, [make_random_feed(model, batch=batch) for batch in (1, 3)])
    elif path.stem == "bert_classifier":
        result = optimize_and_compare(model, make_token_feeds(model))
    else:
        result = optimize_and_compare(model, make_token_feeds(model), where=select_unpadded_tokens)
    assert [layer.mask for layer in result.report.attention] == masks
    assert rules <= set(result.report.rewrites)
    assert not {"Softmax", "ReduceMean", "Erf", "Tanh", "Neg"} & set(result.ops) - REMAINING_OPS.get(path.stem, set())
    if len(model.graph.output) > 1:
        assert result.ops["Attention" if path.stem == "gemma2" else "GroupQueryAttention"] == len(masks)
    onnx.checker.check_model(result.model)
    assert_idempotent(result.model)
