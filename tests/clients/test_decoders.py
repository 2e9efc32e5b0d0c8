"""Tests that optimized Optimum exports generate the same greedy tokens as PyTorch."""

import numpy as np
import onnxruntime
import pytest
from real.generation import (
    GREEDY_OPTIONS,
    NEW_TOKEN_COUNT,
    PROMPTS,
    assert_all_fused,
    extract_cache,
    generate_in_pytorch,
    load_left_padding_tokenizer,
    make_empty_cache,
    run_session,
)

pytestmark = pytest.mark.real

T5 = "google-t5/t5-small"


def test_optimum_causal_lm_matches_pytorch_with_left_padding(optimized_export):
    from optimum.onnxruntime import ORTModelForCausalLM

    name = "distilbert/distilgpt2"
    model_directory, reports = optimized_export(name, "text-generation-with-past")
    assert_all_fused(reports["model"], 6)
    inputs = load_left_padding_tokenizer(model_directory)(PROMPTS, padding=True, return_tensors="pt")
    tokens = ORTModelForCausalLM.from_pretrained(model_directory).generate(**inputs, **GREEDY_OPTIONS)
    assert tokens[:, -NEW_TOKEN_COUNT:].tolist() == generate_in_pytorch(name, PROMPTS)


@pytest.fixture(params=["right", "left"])
def translation(request, optimized_export):
    """The model directory, a batch padded on one side, and PyTorch's tokens for that batch."""
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    model_directory, reports = optimized_export(T5, "text2text-generation-with-past")
    assert_all_fused(reports["encoder_model"], 6)
    assert_all_fused(reports["decoder_model_merged"], 24)
    tokenizer = AutoTokenizer.from_pretrained(model_directory, padding_side=request.param)
    inputs = tokenizer([f"translate English to German: {text}" for text in PROMPTS], padding=True, return_tensors="pt")
    return (
        model_directory,
        inputs,
        AutoModelForSeq2SeqLM.from_pretrained(T5).generate(**inputs, **GREEDY_OPTIONS).numpy(),
    )


def test_optimum_seq2seq_matches_pytorch(translation):
    from optimum.onnxruntime import ORTModelForSeq2SeqLM

    model_directory, inputs, expected = translation
    assert (
        ORTModelForSeq2SeqLM.from_pretrained(model_directory).generate(**inputs, **GREEDY_OPTIONS).tolist()
        == expected.tolist()
    )


def test_t5_matches_pytorch_in_onnxruntime(translation):
    model_directory, inputs, expected = translation
    encoder = onnxruntime.InferenceSession(model_directory / "encoder_model.onnx")
    decoder = onnxruntime.InferenceSession(model_directory / "decoder_model_merged.onnx")
    source = {name: tensor.numpy() for name, tensor in inputs.items()}
    feed = make_empty_cache(decoder, len(expected)) | {
        "encoder_hidden_states": run_session(encoder, source)["last_hidden_state"],
        "encoder_attention_mask": source["attention_mask"],
    }
    tokens = [expected[:, :1]]  # the start token
    for step in range(expected.shape[1] - 1):
        outputs = run_session(decoder, feed | {"input_ids": tokens[-1], "use_cache_branch": np.array([step > 0])})
        feed |= extract_cache(outputs)
        tokens.append(outputs["logits"].argmax(-1))
    # PyTorch fills each row with the pad token, 0, once it has ended.
    assert np.where(expected == 0, 0, np.hstack(tokens)).tolist() == expected.tolist()
