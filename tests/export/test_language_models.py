"""Mixtures of experts, hybrids, adapters and large checkpoints, with random weights, against PyTorch."""

import json

import numpy as np
import onnx
import pytest
from graphs import count_ops, create_session
from tokenizers import Tokenizer, models

import onnxweld
from onnxweld.errors import OnnxweldError

pytestmark = pytest.mark.real

SIZES = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "vocab_size": 96,
    "eos_token_id": 1,
    "pad_token_id": 0,
    "bos_token_id": 2,
}
ATTENTION = SIZES | {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 64,
    "max_position_embeddings": 128,
}
DELTA = ATTENTION | {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 2, "mamba_chunk_size": 8}
MODELS = {
    "Lfm2ForCausalLM": (ATTENTION | {"layer_types": ["conv", "full_attention"]}, ["CausalConvWithState"]),
    "Qwen3_5ForCausalLM": (DELTA, ["CausalConvWithState", "LinearAttention"]),
    "Qwen3NextForCausalLM": (DELTA | EXPERTS, ["LinearAttention", "MoE"]),
    "BambaForCausalLM": (ATTENTION | MAMBA | {"attn_layer_indices": [1]}, ["LinearAttention"]),
    "Mamba2ForCausalLM": (
        SIZES | {"num_heads": 8, "head_dim": 16, "state_size": 8, "n_groups": 2, "chunk_size": 8},
        ["LinearAttention"],
    ),
    "GptOssForCausalLM": (
        ATTENTION | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "sliding_window": 8},
        ["MoE"],
    ),
    "OlmoeForCausalLM": (ATTENTION | {"num_experts": 8, "num_experts_per_tok": 2}, ["MoE"]),
}
PROMPT = list(range(5, 25))


def compute_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def add_tokenizer(directory):
    Tokenizer(models.BPE({chr(33 + n): n for n in range(94)}, [])).save(str(directory / "tokenizer.json"))


def generate_with_genai(directory, prompt, token_count):
    import onnxruntime_genai as genai

    model = genai.Model(str(directory))
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(min_length=len(prompt) + token_count, max_length=len(prompt) + token_count)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0).tolist()


def generate_with_pytorch(model, prompt, token_count):
    tokens = list(prompt)
    for _ in range(token_count):
        scores = compute_logits(model, tokens)[-1]
        scores[SIZES["eos_token_id"]] = -np.inf
        tokens.append(int(scores.argmax()))
    return tokens


@pytest.mark.parametrize("name", MODELS)
def test_padding_does_not_change_recurrent_state(save, tmp_path, name):
    config, kernels = MODELS[name]
    reference = save(name, config | ({"sliding_window": 64} if "sliding_window" in config else {}))
    [(path, report)] = onnxweld.optimize_files(tmp_path, tmp_path / "out").items()
    assert report.verification.status == "passed"
    assert not (report.refusals or report.rejections or report.unfused_experts)
    assert not any("not checked" in note for note in report.verification.notes)
    assert all(count_ops(onnx.load(path))[kernel] for kernel in kernels)

    inference_session = create_session(onnx.load(path), optimize=True)
    masks = [np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1]]), np.ones((4, 1), int)]
    masks.append(np.array([[1, 1], [0, 1], [1, 0], [1, 1]]))
    rng, full_mask, rows = np.random.default_rng(0), np.zeros((4, 0), int), [[], [], [], []]
    input_shapes = {value.name: value.shape for value in inference_session.get_inputs()}
    feed = {
        x: np.zeros([4, *(n if isinstance(n, int) else 0 for n in shape[1:])], "f") for x, shape in input_shapes.items()
    }
    for mask in masks:
        ids, full_mask = rng.integers(3, 96, mask.shape), np.hstack([full_mask, mask])
        positions = np.maximum(full_mask.cumsum(1) - 1, 0)[:, -mask.shape[1] :]
        feed |= {"input_ids": ids, "position_ids": positions, "attention_mask": full_mask}
        logits, *presents = inference_session.run(None, {x: feed[x] for x in input_shapes})
        feed |= {
            x.name.replace("present", "past_key_values"): y
            for x, y in zip(inference_session.get_outputs()[1:], presents, strict=True)
        }
        for row, tokens in enumerate(rows):
            tokens += ids[row, mask[row] == 1].tolist()
            expected = compute_logits(reference, tokens)[-mask[row].sum() :]
            np.testing.assert_allclose(logits[row, mask[row] == 1], expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("name", [name for name in MODELS if name != "Mamba2ForCausalLM"])
def test_genai_tokens_match_pytorch(save, tmp_path, name):
    reference = save(name, MODELS[name][0])
    add_tokenizer(tmp_path)
    onnxweld.optimize_files(tmp_path, tmp_path / "out", genai=True)
    assert generate_with_genai(tmp_path / "out", PROMPT, 30) == generate_with_pytorch(reference, PROMPT, 30)


def test_sliding_window_limits_cache_length(save, tmp_path):
    import onnxruntime_genai as genai

    reference = save("GptOssForCausalLM", MODELS["GptOssForCausalLM"][0])
    add_tokenizer(tmp_path)
    onnxweld.optimize_files(tmp_path, tmp_path / "out", genai=True)
    model = genai.Model(str(tmp_path / "out"))
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(batch_size=2, min_length=70, max_length=70)
    generator = genai.Generator(model, parameters)
    prompts = [PROMPT[:8], [7, 8, 9]]
    generator.append_tokens(np.array([prompt + [0] * (8 - len(prompt)) for prompt in prompts]))
    while not generator.is_done():
        generator.generate_next_token()
    assert [generator.get_output(f"present.{layer}.key").shape[2] for layer in range(2)] == [24, 70]
    for row, prompt in enumerate(prompts):
        assert generator.get_sequence(row)[8:].tolist() == generate_with_pytorch(reference, prompt, 62)[len(prompt) :]
    with pytest.raises(RuntimeError, match="too small"):
        genai.Generator(model, parameters).append_tokens(np.array([PROMPT, [7] + [0] * 19]))


@pytest.mark.parametrize("chunk", [256, 19])
def test_speculation_preserves_greedy_tokens(save, tmp_path, monkeypatch, chunk):
    monkeypatch.setattr("onnxweld.clients.genai._PROMPT_CHUNK_SIZE", chunk)
    reference = save("LlamaForCausalLM", ATTENTION)
    add_tokenizer(tmp_path)
    onnxweld.optimize_files(tmp_path, tmp_path / "out", speculate=True)
    prompt = generate_with_pytorch(reference, PROMPT, 20) + PROMPT
    assert generate_with_genai(tmp_path / "out", prompt, 40) == generate_with_pytorch(reference, prompt, 40)


def test_target_without_recurrent_kernels_is_refused(save, tmp_path):
    save("Lfm2ForCausalLM", MODELS["Lfm2ForCausalLM"][0])
    with pytest.raises(OnnxweldError, match="CausalConvWithState"):
        onnxweld.optimize_files(tmp_path, tmp_path / "out", target="onnx")


@pytest.mark.parametrize("name", ["OlmoeForCausalLM", "Lfm2ForCausalLM"])
def test_offloaded_checkpoint_matches_pytorch(save, tmp_path, monkeypatch, name):
    import torch

    from onnxweld.execute import partitions as stages
    from onnxweld.sources.export import offload

    reference = save(name, MODELS[name][0]).to(torch.bfloat16)
    reference.save_pretrained(tmp_path)
    reference = type(reference).from_pretrained(tmp_path, dtype=torch.float32)
    add_tokenizer(tmp_path)
    for module in (stages, offload):
        monkeypatch.setattr(module, "fits_in_memory", lambda size: False)
    monkeypatch.setattr(stages, "MAX_PARTITION_BYTES", 200_000)
    monkeypatch.setattr(offload, "_MIN_OFFLOADED_ELEMENTS", 2048)
    [report] = onnxweld.optimize_files(tmp_path, tmp_path / "out", genai=True).values()
    assert report.verification.status == "passed"
    assert any("a few layers at a time" in note for note in report.verification.notes)
    assert generate_with_genai(tmp_path / "out", PROMPT, 10) == generate_with_pytorch(reference, PROMPT, 10)


def test_adapter_generates_in_genai(save, tmp_path):
    import peft

    base = save("LlamaForCausalLM", ATTENTION)
    add_tokenizer(tmp_path)
    base_tokens = generate_with_pytorch(base, PROMPT, 10)
    peft_config = peft.LoraConfig(
        target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    adapted_model, adapter = peft.get_peft_model(base, peft_config).eval(), tmp_path / "runs" / "adapter"
    adapted_model.save_pretrained(adapter)
    adapter_config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(
        json.dumps(adapter_config | {"base_model_name_or_path": str(tmp_path)})
    )
    onnxweld.optimize_files(adapter, tmp_path / "out", genai=True)
    assert (
        generate_with_genai(tmp_path / "out", PROMPT, 10)
        == generate_with_pytorch(adapted_model, PROMPT, 10)
        != base_tokens
    )
    assert not (tmp_path / "out" / "adapter_config.json").exists()

    (adapter / "adapter_config.json").write_text(json.dumps(adapter_config | {"base_model_name_or_path": "./gone"}))
    with pytest.raises(OnnxweldError, match=r"base model.*gone"):
        onnxweld.optimize_files(adapter, tmp_path / "other")
