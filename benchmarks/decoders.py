"""Benchmarks decoders in onnxruntime-genai with a shared KV buffer, as applications run them, against llama.cpp.

    pip install torch '.[bench]' gguf llama-cpp-python
    python benchmarks/decoders.py WORK [--only NAME ...]

llama-cpp-python must be built from source. Every candidate uses one thread per physical core. WORK caches the built
models and the results.
"""

import argparse
import json
import multiprocessing
import time
from pathlib import Path

import headline
import numpy as np
import psutil
import tables
from candidates import PEERS_SCRIPT, RESULTS_FILE_NAME, run_onnxweld, run_required_build
from models import compute_kl_divergence, load_paragraphs, load_tokenizer

HUB_IDS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2_360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
ONNXWELD_FLAGS = ["--fast", "--fast --cache float", "--fast --speculate"]  # all but the first are used only for smollm2
THREAD_COUNT, ROUND_COUNT, NEW_TOKEN_COUNT, EDITED_TOKEN_COUNT = psutil.cpu_count(logical=False), 3, 48, 160


class GenAIDecoder:
    """A greedy decoder in onnxruntime-genai. `append_token` feeds one token and returns the next logits."""

    def __init__(self, directory):
        import onnxruntime_genai as genai

        config = genai.Config(str(directory))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": THREAD_COUNT}}}}))
        self.genai, self.model = genai, genai.Model(config)

    def prefill(self, prompt, new_token_count):
        parameters = self.genai.GeneratorParams(self.model)
        parameters.set_search_options(max_length=len(prompt) + new_token_count + 32, do_sample=False)
        self.generator = self.genai.Generator(self.model, parameters)
        self.generator.append_tokens(prompt)

    def generate_token(self):
        self.generator.generate_next_token()
        return None if self.generator.is_done() else int(self.generator.get_next_tokens()[0])

    def append_token(self, token):
        self.generator.append_tokens([token])
        return self.generator.get_output("logits")[0, -1]


class LlamaCppDecoder:
    """A greedy decoder in llama.cpp, with the methods of `GenAIDecoder`."""

    def __init__(self, path):
        import llama_cpp

        settings = {"n_ctx": 4352, "n_threads": THREAD_COUNT, "n_threads_batch": THREAD_COUNT, "flash_attn": True}
        self.llama_cpp, self.model = llama_cpp, llama_cpp.Llama(str(path), verbose=False, **settings)

    def prefill(self, prompt, new_token_count):
        self.model.reset()
        self.model.eval(prompt)
        self.last_token = None

    def generate_token(self):
        self.last_token = int(
            (self._read_logits() if self.last_token is None else self.append_token(self.last_token)).argmax()
        )
        return self.last_token

    def append_token(self, token):
        self.model.eval([token])
        return self._read_logits()

    def _read_logits(self):
        return np.ctypeslib.as_array(
            self.llama_cpp.llama_get_logits_ith(self.model.ctx, -1), (self.model.n_vocab(),)
        ).copy()


class PyTorchDecoder:
    """A greedy fp32 decoder in transformers, with the methods of `GenAIDecoder`."""

    def __init__(self, hub_id):
        import torch
        import transformers

        torch.set_num_threads(THREAD_COUNT)
        torch.set_grad_enabled(False)
        self.make_tensor = torch.tensor
        self.model = transformers.AutoModelForCausalLM.from_pretrained(hub_id, dtype="float32")

    def prefill(self, prompt, new_token_count):
        self.output, self.last_token = self.model(self.make_tensor([prompt]), logits_to_keep=1), None

    def generate_token(self):
        self.last_token = int(
            (self.output.logits[0, -1] if self.last_token is None else self.append_token(self.last_token)).argmax()
        )
        return self.last_token

    def append_token(self, token):
        self.output = self.model(self.make_tensor([[token]]), cache=self.output.cache)
        return self.output.logits[0, -1].numpy()


def serve_requests(decoder_class, source, pipe):
    """Load `source` in `decoder_class`, and answer each request of `DecoderProcess.run_prompt` on `pipe`."""
    model = decoder_class(source)
    while True:
        prompt, new_token_count, forced_tokens = pipe.recv()
        start_time = time.perf_counter()
        model.prefill(prompt, new_token_count)
        if forced_tokens:
            pipe.send(np.array([model.append_token(token) for token in forced_tokens]))
            continue
        tokens, first_token_time = [model.generate_token()], time.perf_counter()
        while len(tokens) < new_token_count and tokens[-1] is not None:
            tokens.append(model.generate_token())
        end_time = time.perf_counter()
        time.sleep(0.3)
        pipe.send(
            (1e3 * (first_token_time - start_time), 1e3 * (end_time - first_token_time) / max(len(tokens) - 1, 1))
        )


class DecoderProcess:
    """A decoder in a separate process, so that its idle threads do not spin while another candidate is timed."""

    def __init__(self, name, decoder_class, source):
        self.name, (self.pipe, child_pipe) = name, multiprocessing.Pipe()
        paths = [source] if Path(source).is_file() else Path(source).glob("model.onnx*")
        self.megabytes = sum(path.stat().st_size for path in paths) / 1e6 or None
        self.process = multiprocessing.get_context("spawn").Process(
            target=serve_requests, args=(decoder_class, source, child_pipe), daemon=True
        )
        self.process.start()
        child_pipe.close()

    def run_prompt(self, prompt, new_token_count, forced_tokens=None):
        """Return the logits after each of `forced_tokens` or, without them, the prefill and per-token milliseconds."""
        self.pipe.send((prompt, new_token_count, forced_tokens))
        return self.pipe.recv()


def start_candidates(name, work_directory):
    hub_id, processes = HUB_IDS[name], []
    if name != "granite":  # a mixture of experts, which neither the builder nor the GGUF converter supports
        for title, decoder_class, command, output_path in (
            ("GenAI builder, int8", GenAIDecoder, ["genai", "int8"], work_directory / "builder/model.onnx"),
            ("llama.cpp, Q8_0", LlamaCppDecoder, ["gguf"], work_directory / "gguf/model.gguf"),
        ):
            run_required_build(title, [PEERS_SCRIPT, command[0], hub_id, output_path, *command[1:]], output_path)
            processes.append(
                DecoderProcess(
                    title, decoder_class, output_path.parent if decoder_class is GenAIDecoder else output_path
                )
            )
    for flags in ONNXWELD_FLAGS[: None if name == "smollm2" else 1]:
        output_path = run_onnxweld(f"onnxweld {flags}", hub_id, ["--genai", *flags.split()], work_directory)
        processes.append(DecoderProcess(f"onnxweld {flags}", GenAIDecoder, output_path))
    return processes


def make_prompts(hub_id):
    """Return the tokens of a long text to continue, and of a chat request whose answer copies part of its prompt."""
    import transformers

    tokenizer = load_tokenizer(hub_id)
    text = tokenizer.encode(" ".join(text for _, text in load_paragraphs()[:200])).ids
    passage = tokenizer.decode(text[5000:5200])
    request = f"Notes:\n{tokenizer.decode(text[:3700])}\n\nRepeat this text, and correct its spelling:\n{passage}"
    chat = transformers.AutoTokenizer.from_pretrained(hub_id).apply_chat_template(
        [{"role": "user", "content": request}], add_generation_prompt=True, tokenize=False
    )
    return text, tokenizer.encode(chat + tokenizer.decode(text[5000:5008]), add_special_tokens=False).ids


def benchmark_decoder(name, work_directory):
    """Return the latencies and the KL divergence from PyTorch of each candidate for `name`, as JSON data."""
    candidates = start_candidates(name, work_directory)
    reference = DecoderProcess("PyTorch, fp32", PyTorchDecoder, HUB_IDS[name])
    text, editing_prompt = make_prompts(HUB_IDS[name])
    workloads = {"128": (text[:128], NEW_TOKEN_COUNT)}
    workloads |= {} if name == "granite" else {"4,000": (text[:4000], NEW_TOKEN_COUNT)}
    workloads |= {"editing": (editing_prompt, EDITED_TOKEN_COUNT)} if name == "smollm2" else {}
    timed_candidates = [reference, *candidates] if name == "granite" else candidates
    records = {candidate.name: {"MB": candidate.megabytes} for candidate in timed_candidates}
    for title, (prompt, new_token_count) in workloads.items():
        rounds = [
            [candidate.run_prompt(prompt, new_token_count) for candidate in timed_candidates]
            for _ in range(ROUND_COUNT if len(prompt) > 999 else 5 * ROUND_COUNT)
        ]
        for candidate, (prefill_ms, decode_ms) in zip(timed_candidates, np.median(rounds, axis=0), strict=True):
            records[candidate.name] |= {f"prompt {title}": prefill_ms, f"token {title}": decode_ms}
        if title != "editing":
            forced_tokens = text[len(prompt) : len(prompt) + 128]
            expected = reference.run_prompt(prompt, len(forced_tokens), forced_tokens).astype(float)
            for candidate in candidates:
                actual = candidate.run_prompt(prompt, len(forced_tokens), forced_tokens).astype(float)
                records[candidate.name][f"KL {title}"] = compute_kl_divergence(expected, actual).mean()
    for candidate in (reference, *candidates):
        candidate.process.kill()
        candidate.process.join()
    return {"title": HUB_IDS[name].partition("/")[2], "candidates": records}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work_directory", metavar="WORK", type=Path)
    parser.add_argument("--only", nargs="*", choices=HUB_IDS, default=HUB_IDS)
    arguments = parser.parse_args()
    for name in arguments.only:
        work_directory = arguments.work_directory.resolve() / f"decoder-{name}"
        work_directory.mkdir(parents=True, exist_ok=True)
        (work_directory / RESULTS_FILE_NAME).write_text(json.dumps(benchmark_decoder(name, work_directory), indent=1))
    tables.publish_decoders(tables.load_results(arguments.work_directory, [f"decoder-{name}" for name in HUB_IDS]))
    headline.publish_headline(arguments.work_directory)


if __name__ == "__main__":
    main()
