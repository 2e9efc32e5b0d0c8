"""Tiny sentence-transformers models with random weights, compared with `encode`."""

import numpy as np
import onnxruntime
import pytest

import onnxweld

pytestmark = pytest.mark.real

WIDTH = 32
CONFIG = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
TEXTS = ["a b c d e f g", "h", "c a b"]


@pytest.fixture
def base_directory(tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.BertConfig(**CONFIG, vocab_size=len(VOCABULARY), initializer_range=0.2)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path / "base")
    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    transformers.BertTokenizer(vocabulary).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def build_modules(name):
    """Return the modules that follow pooling in the test case `name`."""
    import torch
    from sentence_transformers.sentence_transformer.modules import Dense, Dropout, LayerNorm, Normalize

    layer_norm = LayerNorm(16)
    for weight in layer_norm.parameters():
        weight.data += torch.randn_like(weight)
    return {
        "none": [],
        "dense": [Dense(WIDTH, 16), Normalize()],
        "chain": [
            Normalize(),
            Dense(WIDTH, 16, activation_function=torch.nn.GELU(), use_residual=True),
            Dropout(),
            layer_norm,
            Dense(16, 16, bias=False, activation_function=torch.nn.SiLU(), use_residual=True),
            Dense(16, 12, activation_function=torch.nn.ReLU()),
            Dense(12, 12, activation_function=None),
            Normalize(),
        ],
        "softplus": [Dense(WIDTH, 16, activation_function=torch.nn.Softplus())],
    }[name]


def save_model(base_directory, pooling_mode, modules_name, **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    modules = [Transformer(str(base_directory)), Pooling(WIDTH, pooling_mode), *build_modules(modules_name)]
    model = SentenceTransformer(modules=modules, device="cpu", **options)
    model.save(str(base_directory.parent / "model"), create_model_card=False)
    return model, base_directory.parent / "model"


def run_model(path, tokenizer):
    feed = tokenizer(TEXTS, padding=True, return_tensors="np")
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {value.name: feed[value.name] for value in session.get_inputs()})[0], feed


@pytest.mark.parametrize(
    ("pooling_mode", "modules_name", "pool", "truncate_dim"),
    [
        ("mean", "dense", "auto", None),
        ("mean", "dense", "mean", None),
        ("lasttoken", "chain", "auto", 8),
        ("cls", "none", "auto", None),
    ],
)
def test_pooled_model_matches_encode(base_directory, tmp_path, pooling_mode, modules_name, pool, truncate_dim):
    model, directory = save_model(base_directory, pooling_mode, modules_name, truncate_dim=truncate_dim)
    [(path, report)] = onnxweld.optimize_files(directory, tmp_path / "output", pool=pool).items()

    assert report.verification.status == "passed"
    for side in ("right", "left"):
        model.tokenizer.padding_side = side
        actual, feed = run_model(path, model.tokenizer)
        assert feed["attention_mask"][:, 0].all() == (side == "right")
        np.testing.assert_allclose(actual, model.encode(TEXTS), atol=1e-5)
    assert onnxweld.compare(directory, tmp_path / "output").passed


@pytest.mark.parametrize(
    ("pooling_mode", "modules_name", "message"), [("max", "dense", "uses max"), ("mean", "softplus", "Softplus")]
)
def test_unsupported_module_is_refused_by_name(base_directory, tmp_path, pooling_mode, modules_name, message):
    _, directory = save_model(base_directory, pooling_mode, modules_name)
    with pytest.raises(onnxweld.OnnxweldError, match=message):
        onnxweld.optimize_files(directory, tmp_path / "output", pool="auto")


def test_splade_model_retains_masked_lm_head(base_directory, tmp_path):
    from sentence_transformers import SparseEncoder

    model = SparseEncoder(str(base_directory), device="cpu")
    model.save(str(tmp_path / "model"), create_model_card=False)
    [path] = onnxweld.optimize_files(tmp_path / "model", tmp_path / "output")

    logits, feed = run_model(path, model.tokenizer)
    actual = np.log1p(np.maximum(logits * feed["attention_mask"][..., None], 0)).max(axis=1)
    np.testing.assert_allclose(actual, model.encode(TEXTS).to_dense(), atol=1e-5)
    for pool in ("auto", "mean"):
        with pytest.raises(onnxweld.OnnxweldError, match="uses SpladePooling"):
            onnxweld.optimize_files(tmp_path / "model", tmp_path / "pooled", pool=pool)
