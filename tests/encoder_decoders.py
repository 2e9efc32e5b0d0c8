"""A small encoder with its decoders, in Optimum's directory layout."""

import json

import numpy as np
import onnx
from graphs import (
    HEADS,
    VOCABULARY_SIZE,
    WIDTH,
    Graph,
    add_attention,
    add_head_projection,
    add_layer_norm,
    add_linear,
    add_padding_bias,
    build_encoder,
)
from onnx import helper
from tokenizers import Tokenizer, models, pre_tokenizers

HEAD_SIZE = WIDTH // HEADS
CACHE_NAMES = [f"0.{side}.{part}" for side in ("decoder", "encoder") for part in ("key", "value")]


def _build_decoder_step(graph, inputs, has_past):
    """Return the logits and the cache. Each call generates the same weights."""
    graph.rng, ids = np.random.default_rng(1), inputs["input_ids"]
    hidden = add_layer_norm(graph, graph.Gather(graph.weight(VOCABULARY_SIZE, WIDTH), ids))
    query, *self_kv = (add_head_projection(graph, hidden, HEADS, HEAD_SIZE) for _ in range(3))
    cross_kv = [add_head_projection(graph, inputs["encoder_hidden_states"], HEADS, HEAD_SIZE) for _ in range(2)]
    if has_past:
        pasts = [inputs[f"past_key_values.{name}"] for name in CACHE_NAMES]
        self_kv, cross_kv = [graph.Concat(*pair, axis=2) for pair in zip(pasts, self_kv, strict=False)], pasts[2:]
    key_count = self_kv[0].size(2)
    is_future = graph.Less(
        graph.Range(key_count - ids.size(1), key_count, 1).unsqueeze(1), graph.Range(0, key_count, 1)
    )
    hidden = add_layer_norm(
        graph,
        hidden
        + add_linear(
            graph,
            add_attention(graph, query, *self_kv, HEAD_SIZE**-0.5, graph.Where(is_future, -3e38, 0.0)),
            WIDTH,
            WIDTH,
        ),
    )
    context = add_attention(
        graph,
        add_head_projection(graph, hidden, HEADS, HEAD_SIZE),
        *cross_kv,
        HEAD_SIZE**-0.5,
        add_padding_bias(graph, inputs["encoder_attention_mask"]),
    )
    logits = add_linear(
        graph,
        add_layer_norm(graph, hidden + add_linear(graph, context, WIDTH, WIDTH)),
        WIDTH,
        VOCABULARY_SIZE,
        bias=False,
    )
    return [logits, *self_kv, *([np.zeros((0, HEADS, 1, HEAD_SIZE), "f4")] * 2 if has_past else cross_kv)]


def build_decoder(form):
    """Build the decoder of `form`: "merged", "first" (prefill) or "later" (decode)."""
    graph = Graph()
    inputs = {
        "input_ids": graph.input("input_ids", ["batch", "new"], np.int64),
        "encoder_hidden_states": graph.input("encoder_hidden_states", ["batch", "source", WIDTH]),
        "encoder_attention_mask": graph.input("encoder_attention_mask", ["batch", "source"], np.int64),
    }
    for name in CACHE_NAMES if form != "first" else ():
        length = "source" if "encoder" in name else "past"
        inputs[f"past_key_values.{name}"] = graph.input(f"past_key_values.{name}", ["batch", HEADS, length, HEAD_SIZE])
    if form == "merged":
        decode_branch, prefill_branch = (
            graph.body(lambda has_past=has_past: _build_decoder_step(graph, inputs, has_past))
            for has_past in (True, False)
        )
        outputs = graph.If(
            graph.input("use_cache_branch", [1], bool), then_branch=decode_branch, else_branch=prefill_branch, outputs=5
        )
    else:
        outputs = _build_decoder_step(graph, inputs, form == "later")[: 3 if form == "later" else 5]
    model = graph.model(**dict(zip(["logits", *(f"present.{name}" for name in CACHE_NAMES)], outputs, strict=False)))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("logits", 1, ["batch", "new", VOCABULARY_SIZE]))
    return model


def save_encoder_decoder(directory, forms=("merged",)):
    directory.mkdir()
    names = {"merged": "decoder_model_merged", "first": "decoder_model", "later": "decoder_with_past_model"}
    onnx.save(build_encoder(layers=1), directory / "encoder_model.onnx")
    for form in forms:
        onnx.save(build_decoder(form), directory / f"{names[form]}.onnx")
    config = {"decoder_start_token_id": 2, "forced_bos_token_id": 7, "eos_token_id": 1, "max_position_embeddings": 10}
    (directory / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(
        models.WordLevel({letter: ord(letter) - 96 for letter in "abcdefghijklmnopqrstuvwxyz"} | {"?": 0}, "?")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(directory / "tokenizer.json"))
    letters = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz"), (12, 7))
    (directory / "texts.txt").write_text("\n".join(map(" ".join, letters)))
    return directory
