"""Helpers for the tests of pretrained language models."""

import numpy as np

PROMPTS = ["The capital of France is", "Once upon a time, in a small village by the sea, there lived", "One, two,"]
NEW_TOKEN_COUNT = 16
GREEDY_OPTIONS = {"do_sample": False, "max_new_tokens": NEW_TOKEN_COUNT}


def assert_all_fused(report, attention_count):
    assert (len(report.attention), report.refusals, report.rejections) == (attention_count, (), ())
    assert report.verification.status == "passed"


def load_left_padding_tokenizer(name):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def generate_in_pytorch(name, prompts):
    """Return the greedy tokens of the model `name` for `prompts`, each run separately to avoid padding."""
    import torch
    from transformers import AutoModelForCausalLM

    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        load_left_padding_tokenizer(name),
    )
    rows = [
        model.generate(**tokenizer(prompt, return_tensors="pt"), **GREEDY_OPTIONS)[0].tolist() for prompt in prompts
    ]
    tokens = [row[len(tokenizer.encode(prompt)) :] for row, prompt in zip(rows, prompts, strict=True)]
    assert all(len(row) == NEW_TOKEN_COUNT for row in tokens), "choose a prompt that does not end early"
    return tokens


def run_session(session, values):
    """Run `session` on the entries of `values` that it declares as inputs, and return every output by name."""
    results = session.run(None, {input_info.name: values[input_info.name] for input_info in session.get_inputs()})
    return dict(zip((output.name for output in session.get_outputs()), results, strict=True))


def make_empty_cache(session, batch_size):
    pasts = [input_info for input_info in session.get_inputs() if input_info.name.startswith("past_key_values")]
    return {past.name: np.zeros((batch_size, past.shape[1], 0, past.shape[3]), np.float32) for past in pasts}


def extract_cache(outputs):
    """Return the presents in `outputs` as pasts. A merged decoder returns empty tensors for unchanged entries."""
    presents = {name: value for name, value in outputs.items() if name.startswith("present") and value.size}
    return {name.replace("present", "past_key_values"): value for name, value in presents.items()}
