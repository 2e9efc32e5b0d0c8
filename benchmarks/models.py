"""The text and vision models of the benchmark, their inputs, and their error metrics."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from scipy.special import log_softmax
from tokenizers import Tokenizer

from onnxweld.assets.model_assets import ModelAssets
from onnxweld.config.specs import SampleSpec
from onnxweld.inputs.sample_files import load_samples
from onnxweld.inputs.synthetic import create_synthesizer
from onnxweld.io.load import load_model


@dataclass(frozen=True)
class BenchmarkModel:
    """A Hub checkpoint, with the settings that onnxruntime.transformers needs for it."""

    title: str
    hub_id: str
    task: str  # embed, rank, embed_image, predict (without a KV cache) or generate
    peer_model_types: tuple[str, ...]  # the values of `model_type` to try
    head_count: int
    hidden_size: int


MODELS = {
    "minilm": BenchmarkModel("MiniLM", "sentence-transformers/all-MiniLM-L6-v2", "embed", ("bert",), 12, 384),
    "reranker": BenchmarkModel("reranker", "cross-encoder/ms-marco-MiniLM-L6-v2", "rank", ("bert",), 12, 384),
    "siglip": BenchmarkModel("SigLIP", "google/siglip-base-patch16-224", "embed_image", ("clip", "vit"), 12, 768),
    "gpt2_nopast": BenchmarkModel("GPT-2", "openai-community/gpt2", "predict", ("gpt2",), 12, 768),
    "smollm2": BenchmarkModel("SmolLM2", "HuggingFaceTB/SmolLM2-135M-Instruct", "generate", ("qwen3",), 9, 576),
}
LONG_INPUT_MODELS = {
    "modernbert": BenchmarkModel("ModernBERT", "answerdotai/ModernBERT-base", "embed", ("bert",), 12, 768),
    "mpnet": BenchmarkModel(
        "all-mpnet-base-v2", "sentence-transformers/all-mpnet-base-v2", "embed", ("bert",), 12, 768
    ),
}
BATCH_SIZE, MAX_SEQUENCE_LENGTH = 32, 256
KL_BUDGET, COSINE_BUDGET, CORRELATION_BUDGET = 0.02, 0.001, 0.001


@cache
def load_paragraphs():
    """Return (topic title, text) for each prose paragraph of Python's language reference, in a seeded random order."""
    titles_by_text = {
        " ".join(block.split()): text.partition("\n")[0]
        for text in topics.values()
        for block in text.split("\n\n")
        if block[:1].isalpha() and len(block.split()) >= 8
    }
    paragraphs = [(title, text) for text, title in titles_by_text.items()]
    return [paragraphs[index] for index in np.random.default_rng(0).permutation(len(paragraphs))]


@cache
def load_tokenizer(hub_id):
    tokenizer = Tokenizer.from_file(hf_hub_download(hub_id, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def list_sample_images():
    """Return the paths of scikit-image's sample images."""
    import skimage.data

    return sorted(path for path in Path(skimage.data.data_dir).iterdir() if path.suffix in (".png", ".jpg"))


def make_batch_feed(model, texts):
    """Tokenize `texts` with right padding. The feed may have more inputs than a graph declares."""
    encodings = load_tokenizer(model.hub_id).encode_batch(list(texts))
    length = min(max(len(encoding.ids) for encoding in encodings), MAX_SEQUENCE_LENGTH)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {
        name: np.array([(getattr(encoding, field) + [0] * length)[:length] for encoding in encodings])
        for name, field in fields.items()
    }


def make_text_feed(model, token_count, first_paragraph=0):
    """Return a feed with one row of `token_count` tokens of consecutive paragraphs."""
    paragraphs = load_paragraphs()[first_paragraph : first_paragraph + max(token_count // 16, 200)]
    encoding = load_tokenizer(model.hub_id).encode(" ".join(text for _, text in paragraphs))
    token_ids = np.array([encoding.ids[:token_count]])
    return {
        "input_ids": token_ids,
        "attention_mask": np.ones_like(token_ids),
        "token_type_ids": np.zeros_like(token_ids),
        "position_ids": np.arange(token_count)[None],
    }


def add_kv_cache(feed, export_path: Path, past_length=0):
    """Replace the first `past_length` tokens of `feed` with a random KV cache, whose values do not affect latency."""
    rng = np.random.default_rng(0)
    shapes = get_past_shapes(load_model(export_path), past_length)
    kv_cache = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return feed | kv_cache | {name: feed[name][:, past_length:] for name in ("input_ids", "position_ids")}


def get_past_shapes(onnx_model, past_length):
    """Return the shape of each KV cache input of `onnx_model`, for batch size 1."""
    past_inputs = (value for value in onnx_model.graph.inputs if value.name.startswith("past"))
    return {value.name: (1, value.shape[1], past_length, value.shape[3]) for value in past_inputs}


def load_image_feeds(model, export_path: Path, work_directory: Path):
    """Return scikit-image's sample images, preprocessed for `model`."""
    image_directory = work_directory / "images"
    image_directory.mkdir(exist_ok=True)
    for path in list_sample_images():
        path.copy_into(image_directory)
    assets = ModelAssets(Path(hf_hub_download(model.hub_id, "preprocessor_config.json")).parent)
    onnx_model = load_model(export_path)
    signature = create_synthesizer(onnx_model).signature
    return load_samples(SampleSpec(path=image_directory), onnx_model, signature, assets, load_all=True).feeds


def make_workloads(model, export_path, work_directory):
    """Return the feeds of each workload by name. A workload's latency is the sum over its feeds."""
    texts = [text for _, text in load_paragraphs()]
    match model.task:
        case "embed":
            query = "How do I catch several kinds of exception in a single except clause?"
            sorted_texts = sorted(texts[:512], key=lambda text: len(load_tokenizer(model.hub_id).encode(text).ids))
            return {
                "one query": [make_batch_feed(model, [query])],
                "256 tokens": [make_text_feed(model, 256)],
                "2 x 32, shuffled": [make_batch_feed(model, texts[start:][:BATCH_SIZE]) for start in (0, BATCH_SIZE)],
                "2 x 32, sorted": [make_batch_feed(model, sorted_texts[start:][:BATCH_SIZE]) for start in (128, 384)],
            }
        case "rank":
            pairs = [(load_paragraphs()[0][0], text) for text in texts[:BATCH_SIZE]]
            return {"32 pairs": [make_batch_feed(model, pairs)]}
        case "embed_image":
            return {"one image": load_image_feeds(model, export_path, work_directory)[1:2]}
        case "predict":
            return {"128-token prompt": [make_text_feed(model, 128)]}
    return {
        "512-token prompt": [add_kv_cache(make_text_feed(model, 512), export_path)],
        "next token at 64": [add_kv_cache(make_text_feed(model, 65), export_path, 64)],
        "next token at 1,024": [add_kv_cache(make_text_feed(model, 1025), export_path, 1024)],
    }


def make_evaluation_feeds(model, export_path, work_directory):
    """Return the feeds on which the error is measured. None of them is used for calibration."""
    paragraphs = load_paragraphs()[-256:]
    match model.task:
        case "embed":
            return [make_batch_feed(model, [text]) for _, text in paragraphs[:128]]
        case "rank":  # in every second pair, the title matches the text
            pairs = ((paragraphs[index - index % 2][0], paragraphs[index][1]) for index in range(128))
            return [make_batch_feed(model, [pair]) for pair in pairs]
        case "embed_image":
            return load_image_feeds(model, export_path, work_directory)
    # Several candidates return only the last token's logits, so the feeds vary in length.
    feeds = [make_text_feed(model, 8 + index % 24, index) for index in range(160)]
    return feeds if model.task == "predict" else [add_kv_cache(feed, export_path) for feed in feeds]


def extract_predictions(model, output):
    """Return the rows that an application reads from `output`, the first output for a batch of one sample."""
    rows = output[0].astype(np.float64)
    return {"embed": rows.mean(0)[None], "rank": rows[None], "embed_image": rows}.get(model.task, rows[-1:])


def compute_kl_divergence(expected_logits, actual_logits):
    """Return the KL divergence along the last axis."""
    expected, actual = log_softmax(expected_logits, -1), log_softmax(actual_logits, -1)
    return (np.exp(expected) * (expected - actual)).sum(-1)


def compute_cosine_distance(expected, actual):
    """Return 1 minus the cosine similarity along the last axis."""
    return 1 - (expected * actual).sum(-1) / np.linalg.norm(expected, axis=-1) / np.linalg.norm(actual, axis=-1)


def compute_error(model, expected, actual):
    """Return the name of the metric for `model`, its value and its budget."""
    if model.task == "rank":
        return "1 - correlation", 1 - np.corrcoef(expected[:, 0], actual[:, 0])[0, 1], CORRELATION_BUDGET
    if model.task in ("predict", "generate"):
        return "KL", compute_kl_divergence(expected, actual).mean(), KL_BUDGET
    return "1 - cosine", compute_cosine_distance(expected, actual).mean(), COSINE_BUDGET
