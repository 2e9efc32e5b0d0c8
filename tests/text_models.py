"""Model directories with a small text model for each task, and a tokenizer whose words are w2, w3 and so on."""

import json

import numpy as np
import onnx
from graphs import VOCABULARY_SIZE, WIDTH, Graph, add_encoder_layers, build_decoder
from tokenizers import Tokenizer, models, pre_tokenizers

TASK_HEADS = {
    "embeddings": lambda graph, x: {"last_hidden_state": x},
    "labels": lambda graph, x: {"logits": graph.Gather(x, 0, axis=1) @ graph.weight(WIDTH, 3)},
    "ranks": lambda graph, x: {"logits": graph.Gather(x, 1, axis=1) @ graph.weight(WIDTH, 1)},
    "entities": lambda graph, x: {"logits": x @ graph.weight(WIDTH, 3)},
    "spans": lambda graph, x: {name: graph.Squeeze(x @ graph.weight(WIDTH, 1), axes=[2]) for name in ("start", "end")},
}
ARCHITECTURES = {
    "embeddings": "BertModel",
    "labels": "BertForSequenceClassification",
    "ranks": "BertForSequenceClassification",
    "entities": "BertForTokenClassification",
    "spans": "BertForQuestionAnswering",
    "replies": "LlamaForCausalLM",
}


def save_text_model(directory, task, noise=0.0, labels=("O", "B-PER", "I-PER")):
    """Save a model for `task` to `directory`. `noise` is the relative perturbation of its weight matrices."""
    graph = Graph()
    states = add_encoder_layers(graph, layers=1)[0]
    if task != "embeddings":  # otherwise the biases would determine every prediction
        states = states + graph.Gather(
            graph.rng.normal(0, 2, (VOCABULARY_SIZE - 1, WIDTH)).astype("f"), graph.Sub("input_ids", 1)
        )
    model = build_decoder() if task == "replies" else graph.model(**TASK_HEADS[task](graph, states))
    for initializer in (initializer for initializer in model.graph.initializer if len(initializer.dims) == 2):
        array = onnx.numpy_helper.to_array(initializer)
        perturbed = array * (1 + noise * graph.rng.normal(size=array.shape))
        initializer.CopyFrom(onnx.numpy_helper.from_array(perturbed.astype(array.dtype), initializer.name))
    directory.mkdir()
    onnx.save(model, directory / "model.onnx")
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY_SIZE)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(directory / "tokenizer.json"))
    config = {
        "architectures": [ARCHITECTURES[task]],
        "hidden_size": WIDTH,
        "id2label": dict(enumerate(labels)),
        "max_position_embeddings": 64,
    }
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def make_sentences(count, seed=0):
    random = np.random.default_rng(seed)
    return [
        " ".join(f"w{n}" for n in random.integers(2, VOCABULARY_SIZE, random.integers(4, 12))) for _ in range(count)
    ]
