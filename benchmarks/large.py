"""Writes a random 7B bf16 checkpoint, converts it to an int4 GenAI directory, and generates tokens with that.

    python benchmarks/large.py WORK

It needs 25 GB of disk. Peak memory is the summed RSS of onnxweld and its workers, including mapped file pages.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import tables
import torch
from decoders import GenAIDecoder
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file

HIDDEN_SIZE, INTERMEDIATE_SIZE, LAYER_COUNT, HEAD_COUNT, KV_HEAD_COUNT, VOCAB_SIZE = 4096, 14336, 31, 32, 8, 49152
TOKENIZER_HUB_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"


def make_matrix(row_count, column_count, gain=1.0):
    return (torch.randn(row_count, column_count) * (gain / column_count**0.5)).bfloat16()


def make_layer_weights(index):
    """Return the weights of layer `index`, scaled to make a small residual update, as in a trained model."""
    kv_size, gain = HIDDEN_SIZE * KV_HEAD_COUNT // HEAD_COUNT, (2 * LAYER_COUNT) ** -0.5
    weights = {
        "self_attn.q_proj": make_matrix(HIDDEN_SIZE, HIDDEN_SIZE),
        "self_attn.k_proj": make_matrix(kv_size, HIDDEN_SIZE),
        "self_attn.v_proj": make_matrix(kv_size, HIDDEN_SIZE),
        "self_attn.o_proj": make_matrix(HIDDEN_SIZE, HIDDEN_SIZE, gain),
        "mlp.gate_proj": make_matrix(INTERMEDIATE_SIZE, HIDDEN_SIZE),
        "mlp.up_proj": make_matrix(INTERMEDIATE_SIZE, HIDDEN_SIZE),
        "mlp.down_proj": make_matrix(HIDDEN_SIZE, INTERMEDIATE_SIZE, gain),
    }
    weights |= {name: torch.ones(HIDDEN_SIZE).bfloat16() for name in ("input_layernorm", "post_attention_layernorm")}
    return {f"model.layers.{index}.{name}.weight": weight for name, weight in weights.items()}


def write_checkpoint(directory):
    directory.mkdir(parents=True)
    torch.manual_seed(0)
    weight_map: dict[str, str] = {}
    for index in range(LAYER_COUNT + 1):
        if index < LAYER_COUNT:
            weights = make_layer_weights(index)
        else:
            weights = {
                "model.embed_tokens.weight": make_matrix(VOCAB_SIZE, HIDDEN_SIZE, HIDDEN_SIZE**0.5),
                "lm_head.weight": make_matrix(VOCAB_SIZE, HIDDEN_SIZE, 2),
            }
            weights["model.norm.weight"] = torch.ones(HIDDEN_SIZE).bfloat16()
        name = f"model-{index + 1:05}-of-{LAYER_COUNT + 1:05}.safetensors"
        save_file(weights, directory / name, {"format": "pt"})
        weight_map |= dict.fromkeys(weights, name)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(TOKENIZER_HUB_ID, name), directory)
    sizes = {
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": INTERMEDIATE_SIZE,
        "num_hidden_layers": LAYER_COUNT,
        "vocab_size": VOCAB_SIZE,
    }
    sizes |= {"num_attention_heads": HEAD_COUNT, "num_key_value_heads": KV_HEAD_COUNT, "max_position_embeddings": 4096}
    architecture = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "dtype": "bfloat16",
        "eos_token_id": 2,
    }
    (directory / "config.json").write_text(json.dumps(architecture | sizes))


def measure_process(command):
    """Run `command`, and return its seconds and the peak bytes of its process tree."""
    start_time, peak_bytes, process = time.monotonic(), 0, psutil.Popen(command)
    while process.poll() is None:
        with suppress(psutil.Error):
            # Between fork and exec, a child shares its parent's memory and reports all of it.
            workers = [child for child in process.children(recursive=True) if child.cmdline() != process.cmdline()]
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in (process, *workers)))
        time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.monotonic() - start_time, peak_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work_directory", metavar="WORK", type=Path)
    work_directory = parser.parse_args().work_directory
    checkpoint_directory, output_directory = work_directory / "7b", work_directory / "7b-int4"
    if not (checkpoint_directory / "config.json").exists():
        write_checkpoint(checkpoint_directory)
    seconds, peak_bytes = measure_process(
        [
            sys.executable,
            "-m",
            "onnxweld",
            "optimize",
            checkpoint_directory,
            "-o",
            output_directory,
            "--genai",
            "--precision",
            "int4",
        ]
    )
    model = GenAIDecoder(output_directory)
    model.prefill(list(range(100, 120)), 8)
    tokens = [model.generate_token() for _ in range(8)]
    assert None not in tokens and len(set(tokens)) > 1, tokens
    input_gigabytes, output_gigabytes = (
        sum(file.stat().st_size for file in directory.iterdir()) / 1e9
        for directory in (checkpoint_directory, output_directory)
    )
    row = [
        f"{input_gigabytes:.1f} GB",
        f"{output_gigabytes:.1f} GB",
        f"{seconds / 60:.0f} min",
        f"{peak_bytes / 1e9:.1f} GB",
    ]
    print(tables.format_table(["checkpoint in bf16", "result", "time", "peak memory"], [row]))


if __name__ == "__main__":
    main()
