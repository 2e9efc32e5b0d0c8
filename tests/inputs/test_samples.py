import json

import numpy as np
import onnx_ir as ir
import pytest
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from onnxweld.analysis.signature import (
    Ids,
    Lengths,
    Output,
    OutputRole,
    PaddingMask,
    Past,
    Positions,
    Segments,
    Signature,
    Switch,
    TokenSequence,
)
from onnxweld.assets.model_assets import ModelAssets
from onnxweld.config.specs import SampleSpec
from onnxweld.errors import OnnxweldError
from onnxweld.inputs import builtin, sample_files

FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64
TOKENS = (INT64, ["batch", "tokens"])


ROLES = {
    "input_ids": Ids(5),
    "ids": Ids(5),
    "attention_mask": PaddingMask(),
    "is_padding": PaddingMask(real=0, padded=1),
    "lengths": Lengths(),
    "token_type_ids": Segments(2),
    "position_ids": Positions(),
    "use_cache_branch": Switch(),
    "past_key": Past("present_key", 2, 1),
}


def build_interface_model(output=("batch", "tokens", 8), **inputs):
    values = [ir.val(name, dtype, shape) for name, (dtype, shape) in inputs.items()]
    return ir.Model(ir.Graph(values, [ir.val("y", FLOAT, output)], nodes=[]), ir_version=10)


def make_signature(model):
    """Build the signature from `ROLES`, since `model` has no nodes to derive it from."""
    inputs, shape = {value.name: ROLES.get(value.name) for value in model.graph.inputs}, model.graph.outputs[0].shape
    sequences = tuple(TokenSequence(name, 0, 1) for name, role in inputs.items() if isinstance(role, Ids))
    return Signature(inputs, {"y": Output(OutputRole.SCORES, len(shape), shape[-1])}, sequences)


def load_samples(path, model, model_directory, tokenizer):
    return sample_files.load_samples(
        SampleSpec(path=path), model, make_signature(model), ModelAssets(model_directory, tokenizer)
    )


def load_builtin_text_samples(model, model_directory=None, tokenizer=None):
    return builtin.load_builtin_text(model, make_signature(model), ModelAssets(model_directory, tokenizer))


ENCODER = build_interface_model(input_ids=TOKENS, attention_mask=TOKENS, token_type_ids=TOKENS)


@pytest.fixture
def model_directory(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "cats": 1, "purr": 2, "café": 3, "|": 4}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    tokenizer.post_processor = processors.TemplateProcessing("$A", "$A |:1 $B:1", [("|", 4)])
    tokenizer.enable_padding(length=64)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def save_and_load_feeds(model_directory, name, content, model=ENCODER):
    (model_directory / name).write_bytes(content)
    return load_samples(model_directory / name, model, model_directory=model_directory, tokenizer=None).feeds


def convert_to_lists(feed):
    return {name: array.tolist() for name, array in feed.items()}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "cats purr\ncafé\n"),
        ("a.TXT", "\ufeffcats purr \r\n\r\n  \r\ncafé"),
        ("a.txt", "cats purr\rcafé\r"),
        ("a.jsonl", '\ufeff"cats purr"\r\n\r\n{"id": 7, "text": "caf\\u00e9"}'),
    ],
)
def test_text_is_read_with_any_line_ending_or_bom(model_directory, name, content):
    assert [feed["input_ids"].tolist() for feed in save_and_load_feeds(model_directory, name, content.encode())] == [
        [[1, 2]],
        [[3]],
    ]


@pytest.mark.parametrize("record", [["cats", "purr"], {"query": "cats", "passage": "purr"}])
def test_pair_is_encoded_with_token_type_ids(model_directory, record):
    [feed] = save_and_load_feeds(model_directory, "a.jsonl", json.dumps(record).encode())
    assert convert_to_lists(feed) == {
        "input_ids": [[1, 4, 2]],
        "attention_mask": [[1, 1, 1]],
        "token_type_ids": [[0, 1, 1]],
    }


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n\n", "holds no text"),
        ("a.txt", bytes(range(256)), "not text in a known encoding"),
        ("a.jsonl", b'"cats"\n\n{"text": "purr', "line 3 .* not JSON"),
        ("a.jsonl", b'{"label": 1}', 'line 1 .* "text"'),
        ("a.csv", b"cats", "--text-column"),
        ("a.xlsx", b"cats", "must be a .txt"),
        ("a.npz", b"cats", "not an .npz"),
    ],
)
def test_invalid_file_is_rejected(model_directory, name, content, message):
    with pytest.raises(OnnxweldError, match=message):
        save_and_load_feeds(model_directory, name, content)


def test_decoder_feed_has_positions_and_empty_cache(model_directory):
    cache = (ir.DataType.FLOAT16, ["batch", 2, "past", 4])
    inputs = {"position_ids": (ir.DataType.INT32, TOKENS[1]), "use_cache_branch": (ir.DataType.BOOL, [1])}
    [feed] = save_and_load_feeds(
        model_directory, "a.txt", b"cats purr", build_interface_model(input_ids=TOKENS, past_key=cache, **inputs)
    )
    assert (feed["past_key"].shape, feed.pop("past_key").dtype, feed["position_ids"].dtype) == (
        (1, 2, 0, 4),
        "f2",
        "i4",
    )
    assert convert_to_lists(feed) == {"input_ids": [[1, 2]], "position_ids": [[0, 1]], "use_cache_branch": [False]}


def test_text_is_truncated_to_context_and_padded_to_static_shape(model_directory):
    (model_directory / "config.json").write_text('{"max_position_embeddings": 3}')
    assert save_and_load_feeds(model_directory, "a.txt", b"cats cats cats cats")[0]["input_ids"].shape == (1, 3)
    [feed] = save_and_load_feeds(
        model_directory, "a.txt", b"cats", build_interface_model(ids=(INT64, [2, 3]), attention_mask=(INT64, [2, 3]))
    )
    assert convert_to_lists(feed) == {"ids": [[1, 0, 0]] * 2, "attention_mask": [[1, 0, 0]] * 2}


def test_builtin_text_requires_tokenizer_and_text_only_model(model_directory):
    samples = load_builtin_text_samples(ENCODER, model_directory=None, tokenizer=str(model_directory))
    assert samples.origin == "the built-in text"
    assert not any(feed["token_type_ids"].any() for feed in samples.feeds)
    ranker = build_interface_model(["batch", 1], input_ids=TOKENS, token_type_ids=TOKENS)
    assert all(
        feed["token_type_ids"].any()
        for feed in load_builtin_text_samples(ranker, model_directory=model_directory, tokenizer=None).feeds
    )
    assert load_builtin_text_samples(ENCODER, model_directory=model_directory / "elsewhere", tokenizer=None) is None
    audio_model = build_interface_model(input_ids=TOKENS, sound=(FLOAT, ["batch", 80]))
    assert load_builtin_text_samples(audio_model, model_directory=model_directory, tokenizer=None) is None
    with pytest.raises(OnnxweldError, match="cannot fill the model's input 'sound'"):
        save_and_load_feeds(model_directory, "a.txt", b"cats", audio_model)


def test_padding_follows_convention_of_each_input(model_directory):
    model = build_interface_model(ids=(INT64, [1, 3]), is_padding=(ir.DataType.BOOL, [1, 3]), lengths=(INT64, [1]))
    [feed] = save_and_load_feeds(model_directory, "a.txt", b"cats purr", model)
    assert convert_to_lists(feed) == {"ids": [[1, 2, 0]], "is_padding": [[False, False, True]], "lengths": [2]}


def test_builtin_text_covers_all_kinds_and_declared_prompts(model_directory):
    (model_directory / "config_sentence_transformers.json").write_text('{"prompts": {"query": "café purr café "}}')
    (model_directory / "config.json").write_text('{"max_position_embeddings": 8192}')
    samples = load_builtin_text_samples(ENCODER, model_directory)
    assert len(set(samples.kinds)) >= 7
    assert any(feed["input_ids"][0, :3].tolist() == [3, 2, 3] for feed in samples.feeds)
    assert max(feed["input_ids"].size for feed in samples.feeds) > 2000


def test_loading_samples_leaves_shared_tokenizer_unchanged(model_directory):
    (model_directory / "a.txt").write_text("cats")
    assets = ModelAssets(model_directory)
    serialized = assets.tokenizer.to_str()
    sample_files.load_samples(SampleSpec(path=model_directory / "a.txt"), ENCODER, make_signature(ENCODER), assets)
    builtin.load_builtin_text(ENCODER, make_signature(ENCODER), assets)
    assert assets.tokenizer.to_str() == serialized


def test_text_columns_apply_only_to_columnar_files(model_directory):
    def load_columns(name):
        (model_directory / name).write_text("a,b\ncats,purr")
        spec = SampleSpec(path=model_directory / name, text_columns=("b", "a"))
        return sample_files.load_samples(spec, ENCODER, make_signature(ENCODER), ModelAssets(model_directory))

    assert load_columns("a.csv").feeds[0]["input_ids"].tolist() == [[2, 4, 1]]
    with pytest.raises(OnnxweldError, match="--text-column needs"):
        load_columns("a.txt")


def test_text_without_tokenizer_is_rejected(model_directory):
    (model_directory / "tokenizer.json").unlink()
    with pytest.raises(OnnxweldError, match="--tokenizer"):
        save_and_load_feeds(model_directory, "a.txt", b"cats")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"ids": [[1]], "x": [0.5, 2], "labels": [1]}, None),
        ({"ids": [[1]]}, "no array for input 'x'"),
        ({"ids": [1], "x": [0.5, 2]}, r"'ids' .* has shape \[1\]"),
        ({"ids": [[1]], "x": [0.5]}, r"'x' .* has shape \[1\]"),
        ({"ids": [[1.5]], "x": [0.5, 2]}, "'ids' .* float64 values that do not fit"),
        ({"ids": [[2**40]], "x": [0.5, 2]}, "'ids' .* int64 values that do not fit"),
        ({"ids": np.array([[{}]]), "x": [0.5, 2]}, "plain arrays"),
    ],
)
def test_npz_arrays_are_validated_and_cast(tmp_path, arrays, message):
    model, path = build_interface_model(ids=(ir.DataType.INT32, TOKENS[1]), x=(FLOAT, [2])), tmp_path / "a.npz"
    np.savez(path, **arrays)
    if message:
        with pytest.raises(OnnxweldError, match=message):
            load_samples(path, model, model_directory=None, tokenizer=None)
    else:
        [feed] = load_samples(path, model, model_directory=None, tokenizer=None).feeds
        assert (convert_to_lists(feed), feed["ids"].dtype, feed["x"].dtype) == (
            {"ids": [[1]], "x": [0.5, 2]},
            "i4",
            "f4",
        )


@pytest.mark.parametrize(
    ("sizes", "includes_edge"),
    [({"size": {"height": 4, "width": 4}}, True), ({"size": 4, "do_center_crop": True, "crop_size": 4}, False)],
)
def test_images_are_resized_cropped_and_normalized(tmp_path, sizes, includes_edge):
    config = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "resample": 0} | sizes
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    image = Image.new("RGBA", (24, 8), "red")
    image.paste("blue", (0, 0, 6, 8))
    image.save(tmp_path / "a.PNG")
    (tmp_path / "._a.png").write_bytes(b"a resource fork")
    model = build_interface_model(pixel_values=(FLOAT, ["batch", 3, "height", "width"]))
    [feed] = load_samples(tmp_path, model, model_directory=tmp_path, tokenizer=None).feeds
    assert feed["pixel_values"].shape == (1, 3, 4, 4)
    assert (
        feed["pixel_values"][0, :, 0].T.tolist() == [[-1, -1, 1] if includes_edge else [1, -1, -1]] + [[1, -1, -1]] * 3
    )
    (tmp_path / "b.jpg").write_bytes(b"cut short")
    with pytest.raises(OnnxweldError, match=r"cannot read the image .*b\.jpg"):
        load_samples(tmp_path, model, model_directory=tmp_path, tokenizer=None)
