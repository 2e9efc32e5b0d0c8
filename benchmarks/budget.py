"""Measures the error of default int8 on each kind of input, and writes that table in docs/performance.md.

    pip install torch -e '.[bench]'
    python benchmarks/budget.py WORK

It builds from the Hub ids, and fails if any kind exceeds its budget. The texts come from Python's language reference
and standard library, and none is used for calibration. The models run in plain ONNX Runtime, without onnxweld's code.
"""

import argparse
import inspect
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnxruntime as ort
import tables
from candidates import run_build
from models import COSINE_BUDGET, KL_BUDGET, compute_cosine_distance, compute_kl_divergence, load_paragraphs
from transformers import AutoTokenizer

VARIANT_FLAGS = {"fp32": "", "int8": "--precision int8", "uncalibrated": "--precision int8 --no-verify"}
CHUNK_LENGTH = 512  # tokens of a long prompt per run, so that its logits fit in memory
NON_ENGLISH_TEXTS = [
    "Der Zug nach Leipzig fällt heute wegen einer Störung am Stellwerk aus.",
    "¿Cuánto tiempo hay que hornear un pan de centeno de medio kilo?",
    "La bibliothèque ferme plus tôt le samedi pendant les vacances scolaires.",
    "Wczoraj wieczorem nad jeziorem zerwał się silny wiatr.",
    "Завтра утром ожидается снег и сильный ветер.",
    "週末に祖母の家で梅干しの作り方を教わりました。",
    "这家博物馆每周一闭馆,门票需要提前预约。",
    "Il mercato del pesce apre all'alba e chiude prima di pranzo.",
]


def make_short_texts():
    """Return lists of texts by kind."""
    paragraphs, rng = [text for _, text in load_paragraphs()], np.random.default_rng(0)
    words = sorted({word for text in paragraphs for word in text.split() if word.isalpha() and len(word) > 3})
    return {
        "single words": [str(word) for word in rng.choice(words, 96, replace=False)],
        "short queries": [" ".join(text.split()[:8]) for text in paragraphs[:96]],
        "paragraphs": paragraphs[100:164],
        "digits": [", ".join(map(str, rng.integers(10 ** rng.integers(1, 7), size=8))) for _ in range(48)],
        "code": textwrap.wrap(inspect.getsource(argparse), 400, replace_whitespace=False)[20:52],
        "other languages": NON_ENGLISH_TEXTS,
    }


def make_embedding_inputs(tokenizer):
    """Return lists of token ids by kind, with the prefixes that E5 expects."""
    texts_by_kind = {kind: [f"query: {text}" for text in texts] for kind, texts in make_short_texts().items()}
    texts_by_kind["paragraphs"] = [f"passage: {text}" for text in make_short_texts()["paragraphs"]]
    texts_by_kind["512 tokens"] = [
        "passage: " + " ".join(text for _, text in load_paragraphs()[start : start + 40]) for start in (200, 300, 400)
    ]
    return {kind: tokenizer(texts, truncation=True)["input_ids"] for kind, texts in texts_by_kind.items()}


def make_decoder_inputs(tokenizer):
    """Return lists of token ids by kind, including chat prompts."""

    def encode_chat(text):
        messages = [{"role": "user", "content": text}]
        return tokenizer(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)).input_ids

    def encode_long_chat(token_count, start):
        document = tokenizer("\n\n".join(text for _, text in load_paragraphs()[start : start + 300])).input_ids
        return encode_chat(f"{tokenizer.decode(document[: token_count - 40])}\n\nSummarize this text.")

    return {kind: tokenizer(texts)["input_ids"] for kind, texts in make_short_texts().items()} | {
        "chat": [encode_chat(f"Explain this in simple words: {text}") for _, text in load_paragraphs()[170:194]],
        "chat of 1,900 tokens": [encode_long_chat(1900, start) for start in (200, 300)],
        "chat of 5,800 tokens": [encode_long_chat(5800, 400)],
    }


def run_in_chunks(session, token_ids):
    """Yield the first output of `session` for each chunk of `token_ids`, feeding back the KV cache."""
    shapes = {value.name: value.shape for value in session.get_inputs()}
    cache = {name: np.zeros((1, shape[1], 0, shape[3]), np.float32) for name, shape in shapes.items() if "past" in name}
    for start in range(0, len(token_ids), CHUNK_LENGTH):
        chunk = np.array([token_ids[start : start + CHUNK_LENGTH]])
        stop = start + chunk.size
        feed = cache | {
            "input_ids": chunk,
            "attention_mask": np.ones((1, stop), np.int64),
            "token_type_ids": np.zeros_like(chunk),
            "position_ids": np.arange(start, stop)[None],
        }
        output, *presents = session.run(None, {name: feed[name] for name in shapes})
        cache = dict(zip(cache, presents, strict=False))
        yield output[0]


def compute_pooled_distance(expected, actual):
    """Return the cosine distance between the mean-pooled hidden states, which are the model's embeddings."""
    return compute_cosine_distance(
        *(states.mean(axis=0, dtype=np.float64, keepdims=True) for states in (expected, actual))
    )


MODELS = {
    "intfloat/e5-small-v2": (make_embedding_inputs, compute_pooled_distance, "1 - cosine", COSINE_BUDGET),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (make_decoder_inputs, compute_kl_divergence, "KL", KL_BUDGET),
}


def open_variant(hub_id, variant, work_directory):
    output_directory = work_directory / f"{hub_id.partition('/')[2]}-{variant}"
    arguments = ["-m", "onnxweld", "optimize", hub_id, "-o", output_directory, *VARIANT_FLAGS[variant].split()]
    run_build(arguments, output_directory / "model.onnx")
    if not (model_paths := sorted(output_directory.rglob("model.onnx"))):
        sys.exit(f"{variant} failed: see {output_directory / 'log.txt'}")
    return ort.InferenceSession(model_paths[0])


def measure_errors(hub_id, work_directory):
    """Yield each kind of input with the mean error of each int8 variant."""
    make_inputs, compute_errors, _, _ = MODELS[hub_id]
    sessions = [open_variant(hub_id, variant, work_directory) for variant in VARIANT_FLAGS]
    for kind, sequences in make_inputs(AutoTokenizer.from_pretrained(hub_id)).items():
        chunk_outputs = (
            outputs
            for token_ids in sequences
            for outputs in zip(*(run_in_chunks(session, token_ids) for session in sessions), strict=True)
        )
        errors = np.hstack(
            [[compute_errors(expected, actual) for actual in others] for expected, *others in chunk_outputs]
        )
        print(hub_id, kind, errors.mean(axis=1), file=sys.stderr, flush=True)
        yield kind, *errors.mean(axis=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work_directory", metavar="WORK", type=Path)
    work_directory, formatted_tables, failures = parser.parse_args().work_directory, [], []
    for hub_id, (_, _, metric, budget) in MODELS.items():
        errors = list(measure_errors(hub_id, work_directory))
        failures += [f"{hub_id} on {kind}" for kind, error, _ in errors if not error <= budget]
        header = [f"{hub_id.partition('/')[2]}, {metric} (budget {budget})", "int8", "int8 with `--no-verify`"]
        rows = [[kind, f"{error:.2g}", f"{uncalibrated_error:.2g}"] for kind, error, uncalibrated_error in errors]
        formatted_tables.append(tables.format_table(header, rows))
    tables.publish_section("budget", "\n\n".join(formatted_tables))
    sys.exit(f"error exceeds the budget: {', '.join(failures)}" if failures else 0)


if __name__ == "__main__":
    main()
