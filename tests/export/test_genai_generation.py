"""Compares generation in onnxruntime-genai with PyTorch, on small checkpoints with random weights."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer, models

import onnxweld

pytestmark = pytest.mark.real

VOCABULARY_SIZE, ROPE_THRESHOLD = 96, 16
TOKEN_CONFIG = {"vocab_size": VOCABULARY_SIZE, "eos_token_id": 1, "pad_token_id": 0, "bos_token_id": 2}
DECODER_CONFIG = TOKEN_CONFIG | {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 128,
}
WHISPER_CONFIG = TOKEN_CONFIG | {
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 32 for side in ("encoder", "decoder")},
    "d_model": 32,
    "init_std": 0.5,
    "max_target_positions": 32,
    "decoder_start_token_id": 2,
    "begin_suppress_tokens": None,
}
PROMPT = list(range(5, 45))


def export_for_genai(model_directory, **options):
    vocabulary = {chr(33 + index): index for index in range(VOCABULARY_SIZE)}
    Tokenizer(models.BPE(vocabulary, [])).save(str(model_directory / "tokenizer.json"))
    onnxweld.optimize_files(model_directory, model_directory / "output", genai=True, **options)
    return model_directory / "output"


def create_generator(output_directory, **search_options):
    import onnxruntime_genai as genai

    config = genai.Config(str(output_directory))
    config.overlay(json.dumps({"search": search_options}))
    model = genai.Model(config)
    return genai.Generator(model, genai.GeneratorParams(model))


def generate_until_done(generator):
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0).tolist()


def compute_last_logits(model, token_ids):
    import torch

    with torch.no_grad():
        return model(torch.tensor([token_ids]), use_cache=False).logits[0, -1].numpy()


@pytest.mark.parametrize(("class_name", "rotary_fraction"), [("Phi3ForCausalLM", 0.75), ("LlamaForCausalLM", 1.0)])
def test_longrope_matches_pytorch_across_threshold(save, tmp_path, class_name, rotary_fraction):
    factor_count = int(16 * rotary_fraction)
    rope_parameters = {
        "rope_type": "longrope",
        "rope_theta": 10000.0,
        "short_factor": [1.0] * factor_count,
        "long_factor": [2.0 + index for index in range(factor_count)],
        "original_max_position_embeddings": ROPE_THRESHOLD,
        "partial_rotary_factor": rotary_fraction,
    }
    phi_config = {"original_max_position_embeddings": ROPE_THRESHOLD} if class_name == "Phi3ForCausalLM" else {}
    model = save(class_name, DECODER_CONFIG | phi_config | {"rope_parameters": rope_parameters})
    output_directory = export_for_genai(tmp_path)

    def assert_logits_match(generator):
        expected = compute_last_logits(model, generator.get_sequence(0).tolist())
        np.testing.assert_allclose(generator.get_logits().ravel(), expected, atol=2e-4)

    # The threshold is crossed by a generated token, by a later turn, by the prompt, and by a chunk of the prompt.
    for turn_lengths, chunk_size in [([12], 0), ([10, 20], 0), ([ROPE_THRESHOLD + 1], 0), ([30], 8)]:
        generator = create_generator(output_directory, chunk_size=chunk_size, min_length=100)
        for length in turn_lengths:
            generator.append_tokens(PROMPT[:length])
            assert_logits_match(generator)
        expected_ids = generator.get_sequence(0).tolist()
        for _ in range(10):
            logits = compute_last_logits(model, expected_ids)
            logits[TOKEN_CONFIG["eos_token_id"]] = -np.inf
            expected_ids.append(logits.argmax())
            generator.generate_next_token()
        assert generator.get_sequence(0).tolist() == expected_ids
        assert_logits_match(generator)
    with pytest.raises(RuntimeError, match="batch_size=1"):
        create_generator(output_directory, batch_size=2)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 3, "min_length": 30},
        {"no_repeat_ngram_size": 1, "suppress_tokens": list(range(40, 80)), "bad_words_ids": [[80], [81]]},
    ],
    ids=["beams", "banned-tokens"],
)
def test_generation_settings_match_pytorch(save, tmp_path, settings):
    import torch

    model, prompt = save("LlamaForCausalLM", DECODER_CONFIG), torch.tensor([PROMPT[:6]])
    default_ids = model.generate(prompt, max_length=30)[0].tolist()
    model.generation_config.update(**settings, max_length=30)
    model.generation_config.save_pretrained(tmp_path)
    expected_ids = model.generate(prompt)[0].tolist()
    assert expected_ids != default_ids
    generator = create_generator(export_for_genai(tmp_path))
    generator.append_tokens(PROMPT[:6])
    actual_ids = generate_until_done(generator)
    assert actual_ids in (expected_ids, expected_ids[: expected_ids.index(1)] if 1 in expected_ids else None)


def test_negative_top_k_samples_from_entire_vocabulary(save, tmp_path):
    save("LlamaForCausalLM", DECODER_CONFIG | {"num_hidden_layers": 1})
    (tmp_path / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": -1, "temperature": 1e3}))
    output_directory, sampled_ids = export_for_genai(tmp_path), set()
    for seed in range(200):
        generator = create_generator(output_directory, random_seed=seed, min_length=10)
        generator.append_tokens(PROMPT[:3])
        generator.generate_next_token()
        sampled_ids.add(generator.get_sequence(0)[-1])
    assert len(sampled_ids) > 50  # the default top_k


def test_whisper_suppresses_tokens_like_pytorch(save, tmp_path):
    import onnxruntime_genai as genai
    import torch
    import transformers

    model, prompt = save("WhisperForConditionalGeneration", WHISPER_CONFIG), [2, 3, 4]
    transformers.WhisperFeatureExtractor().save_pretrained(tmp_path)
    features = np.random.default_rng(0).standard_normal((1, 80, 3000), np.float32)

    def generate_in_pytorch(token_ids, **settings):
        inputs = {"input_features": torch.from_numpy(features), "decoder_input_ids": torch.tensor([token_ids])}
        return transformers.GenerationMixin.generate(model, **inputs, max_length=16, min_length=16, **settings)[
            0
        ].tolist()

    def generate_in_genai(token_ids, **search_options):
        generator = create_generator(tmp_path / "output", max_length=16, min_length=16, **search_options)
        inputs = genai.NamedTensors()
        inputs["input_features"], inputs["input_ids"] = features, np.array([token_ids], np.int32)
        generator.set_inputs(inputs)
        return generate_until_done(generator)

    # Suppress tokens that the model would otherwise generate.
    language_id = generate_in_pytorch(prompt[:1])[1]
    settings = {"suppress_tokens": [language_id, *set(generate_in_pytorch(prompt)[3:8])]}
    settings["begin_suppress_tokens"] = generate_in_pytorch(prompt, **settings)[3:4]
    (tmp_path / "generation_config.json").write_text(json.dumps(settings | {"lang_to_id": {"<|en|>": 3}}))
    export_for_genai(tmp_path)
    assert generate_in_genai(prompt) == generate_in_pytorch(prompt, **settings)
    assert generate_in_genai(prompt[:1])[1] == language_id
    assert not set(generate_in_genai(prompt, num_beams=2)[3:]) & set(settings["suppress_tokens"])
