"""Tests that optimized Hub checkpoints generate the same greedy tokens as PyTorch."""

import numpy as np
import onnxruntime
import pytest
from real.generation import (
    NEW_TOKEN_COUNT,
    PROMPTS,
    assert_all_fused,
    extract_cache,
    generate_in_pytorch,
    load_left_padding_tokenizer,
    make_empty_cache,
    run_session,
)

import onnxweld

pytestmark = pytest.mark.real

SMOLLM, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
BATCH_SIZES = (1, len(PROMPTS))  # within one test, so that parallel workers do not each export the model


def generate_in_genai(model_directory, prompts):
    import onnxruntime_genai as genai

    model = genai.Model(str(model_directory))
    settings = genai.GeneratorParams(model)
    settings.set_search_options(batch_size=len(prompts), do_sample=False, max_length=64)
    generator = genai.Generator(model, settings)
    generator.append_tokens(genai.Tokenizer(model).encode_batch(prompts))
    for _ in range(NEW_TOKEN_COUNT):
        generator.generate_next_token()
    return [generator.get_sequence(row)[-NEW_TOKEN_COUNT:].tolist() for row in range(len(prompts))]


def generate_with_left_padding(path, prompts):
    session = onnxruntime.InferenceSession(path)
    encoded = load_left_padding_tokenizer(path.parent)(prompts, padding=True, return_tensors="np")
    ids, mask, cache, tokens = (
        encoded["input_ids"],
        encoded["attention_mask"],
        make_empty_cache(session, len(prompts)),
        [],
    )
    assert mask[:, 0].all() == (len(prompts) == 1)
    for _ in range(NEW_TOKEN_COUNT):
        positions = np.maximum(mask.cumsum(1) - 1, 0)[:, -ids.shape[1] :]
        outputs = run_session(session, {"input_ids": ids, "attention_mask": mask, "position_ids": positions, **cache})
        ids, cache = outputs["logits"][:, -1:].argmax(-1), extract_cache(outputs)
        mask = np.hstack([mask, np.ones_like(ids)])
        tokens.append(ids)
    return np.hstack(tokens).tolist()


def test_smollm_matches_pytorch_in_genai(tmp_path):
    (report,) = onnxweld.optimize_files(SMOLLM, tmp_path, genai=True).values()
    assert_all_fused(report, 30)
    assert {fused.kernel for fused in report.attention} == {"GroupQueryAttention"}
    expected = generate_in_pytorch(SMOLLM, PROMPTS)
    for batch_size in BATCH_SIZES:
        assert generate_in_genai(tmp_path, PROMPTS[:batch_size]) == expected[:batch_size]


def test_gpt2_matches_pytorch_in_onnxruntime(tmp_path):
    ((path, report),) = onnxweld.optimize_files(GPT2, tmp_path).items()
    assert_all_fused(report, 12)
    expected = generate_in_pytorch(GPT2, PROMPTS)
    for batch_size in BATCH_SIZES:
        assert generate_with_left_padding(path, PROMPTS[:batch_size]) == expected[:batch_size]
