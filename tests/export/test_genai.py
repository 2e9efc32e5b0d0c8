import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from onnxweld.assets.model_assets import ModelAssets
from onnxweld.clients.genai import build_genai_config, check_servable, list_genai_notes, prepare_genai_files
from onnxweld.clients.genai_graph import add_rope_length_input, get_longrope_threshold, remove_genai_adaptations
from onnxweld.config.options import Options
from onnxweld.errors import OnnxweldError
from onnxweld.io.atomic import open_transaction
from onnxweld.runtime.session import Session

VOCABULARY_SIZE = 300
DECODER = """
<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]>
decoder (
    int64[batch, sequence] input_ids, int64[batch, total] attention_mask,
    float[batch, 1, past, 8] past_keys_0, float[batch, 1, past, 8] past_values_0
) => (float[batch, sequence, 300] logits, float[batch, 1, total, 8] keys_0, float[batch, 1, total, 8] values_0) {
    axis = Constant <value_ints = [1]> ()
    one = Constant <value = int32 {1}> ()
    mask = Cast <to = 6> (attention_mask)
    lengths = ReduceSum <keepdims = 0> (mask, axis)
    last = Sub (lengths, one)
    longest = ReduceMax <keepdims = 0> (lengths)
    packed = Gather (table, input_ids)
    mixed, keys_0, values_0 = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1> (
        packed, "", "", past_keys_0, past_values_0, last, longest)
    logits = MatMul (mixed, head)
}
"""
TEMPLATE = "{% for message in messages %}[{{ message.content }}]{% endfor %}"


def make_decoder(old="", new=""):
    proto = onnx.parser.parse_model(DECODER.replace(old, new))
    rng = np.random.default_rng(0)
    for name, shape in {"table": (VOCABULARY_SIZE, 32), "head": (16, VOCABULARY_SIZE)}.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32), name))
    return ir.from_proto(proto)


def write_json(path, settings):
    path.write_text(json.dumps(settings))


@pytest.fixture
def source_directory(tmp_path):
    model_directory = tmp_path / "source"
    model_directory.mkdir()
    write_json(model_directory / "config.json", {"n_positions": 64, "eos_token_id": 0, "pad_token_id": None})
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<|endoftext|>"], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(["hello there"], trainer)
    tokenizer.save(str(model_directory / "tokenizer.json"))
    # Each of these three entries stops onnxruntime-genai from loading the tokenizer.
    templates = [{"name": "tools", "template": "no"}, {"name": "default", "template": TEMPLATE}]
    write_json(
        model_directory / "tokenizer_config.json",
        {"tokenizer_class": "Rare", "chat_template": templates, "pad_token": None},
    )
    return model_directory


def write_genai_files(model, source_directory, output_directory, filename):
    files = {
        output_directory / name: content
        for name, content in prepare_genai_files(
            {filename: model}, ModelAssets(source_directory), Options().rewrite_spec
        ).items()
    }
    with open_transaction(list(files)) as pending:
        for path, content in files.items():
            with pending.open_file(path) as file:
                file.write(content)


def test_config_is_derived_from_graph_and_assets(source_directory):
    write_json(source_directory / "generation_config.json", {"eos_token_id": [5, 6], "temperature": 0.6, "unknown": 1})
    assert build_genai_config(make_decoder(), ModelAssets(source_directory), "fast.onnx", Options().rewrite_spec) == {
        "model": {
            "type": "decoder",
            "context_length": 64,
            "vocab_size": VOCABULARY_SIZE,
            "eos_token_id": [5, 6],
            "pad_token_id": 5,
            "decoder": {
                "filename": "fast.onnx",
                "session_options": {"provider_options": [], "intra_op_num_threads": 0},
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "num_key_value_heads": 1,
                "head_size": 8,
                "inputs": {
                    "input_ids": "input_ids",
                    "attention_mask": "attention_mask",
                    "past_key_names": "past_keys_%d",
                    "past_value_names": "past_values_%d",
                },
                "outputs": {"logits": "logits", "present_key_names": "keys_%d", "present_value_names": "values_%d"},
            },
        },
        "search": {"max_length": 64, "past_present_share_buffer": True, "temperature": 0.6},
    }


def test_dynamic_head_size_is_read_from_config(source_directory):
    write_json(source_directory / "config.json", {"hidden_size": 16, "eos_token_id": 0})
    assert (
        build_genai_config(
            make_decoder("past, 8", "past, size"), ModelAssets(source_directory), "m.onnx", Options().rewrite_spec
        )["model"]["decoder"]["head_size"]
        == 8
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("com.microsoft.GroupQueryAttention", "com.microsoft.MultiHeadAttention", "read by MultiHeadAttention"),
        ("    logits =", "    length = Shape (past_keys_0)\n    logits =", "read by Shape"),
        ("    logits =", "    length = Shape <start = -2, end = 3> (past_keys_0)\n    logits =", "read by Shape"),
        ("    logits =", "    length = Shape (keys_0)\n    logits =", "must be a graph output"),
        ("keys_0", "keys_1", "not numbered by layer"),
        ("past, 8", "past, size", "last axis of 'past_keys_0'"),
    ],
)
def test_cache_without_shared_buffer_support_is_rejected(source_directory, old, new, message):
    model = make_decoder(old, new)
    check_servable(ModelAssets(source_directory), model)
    with pytest.raises(OnnxweldError, match=message):
        build_genai_config(model, ModelAssets(source_directory), "model.onnx", Options().rewrite_spec)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("past_", "other_", "no KV cache"),
        ("attention_mask,", "attention_mask, bool[1] use_cache_branch,", "'use_cache_branch'"),
        ("attention_mask,", "attention_mask, int32[batch, sequence] position_ids,", "differ in type"),
        ("logits", "hidden", "the output 'logits'"),
    ],
)
def test_check_servable_rejects_unsupported_interface(source_directory, old, new, message):
    with pytest.raises(OnnxweldError, match=message):
        check_servable(ModelAssets(source_directory), make_decoder(old, new))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_check_servable_rejects_missing_file(source_directory, name):
    (source_directory / name).unlink()
    with pytest.raises(OnnxweldError, match=f"no {name}"):
        check_servable(ModelAssets(source_directory))


def test_unigram_tokenizer_is_rejected(source_directory):
    Tokenizer(models.Unigram()).save(str(source_directory / "tokenizer.json"))
    with pytest.raises(OnnxweldError, match="not BPE"):
        check_servable(ModelAssets(source_directory))


def test_missing_eos_token_id_is_rejected(source_directory):
    write_json(source_directory / "config.json", {})
    with pytest.raises(OnnxweldError, match="eos_token_id"):
        check_servable(ModelAssets(source_directory))


def test_tokenizer_config_is_sanitized_without_modifying_source(source_directory, tmp_path):
    original = (source_directory / "tokenizer_config.json").read_text()
    output_path = tmp_path / "tokenizer_config.json"
    output_path.symlink_to(source_directory / "tokenizer_config.json")
    write_genai_files(make_decoder(), source_directory, tmp_path, "model.onnx")
    assert json.loads(output_path.read_text()) == {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": TEMPLATE,
    }
    assert (source_directory / "tokenizer_config.json").read_text() == original


def test_template_file_overrides_tokenizer_config(source_directory, tmp_path):
    (source_directory / "chat_template.jinja").write_bytes("\ufeffone\r\ntwo".encode())
    write_genai_files(make_decoder(), source_directory, tmp_path, "model.onnx")
    assert json.loads((tmp_path / "tokenizer_config.json").read_text())["chat_template"] == "one\ntwo"


def build_config(model_directory, model=None, **options):
    spec = Options(**options).rewrite_spec
    return build_genai_config(model or make_decoder(), ModelAssets(model_directory), "model.onnx", spec)


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"eos_token": "<end>"}},
        {"tokenizer_config.json": {"eos_token": {"content": "<end>"}}, "generation_config.json": {"eos_token_id": 0}},
        {"tokenizer_config.json": {"eot_token": "<end>"}},
        {"special_tokens_map.json": {"eos_token": "<end>"}},
        {"tokenizer_config.json": {"chat_template": "{% for m in messages %}{{ m.content }} <end>\n{% endfor %}"}},
    ],
)
def test_eos_token_id_includes_end_of_turn_token(source_directory, files):
    tokenizer = Tokenizer.from_file(str(source_directory / "tokenizer.json"))
    tokenizer.add_special_tokens(["<end>", "<unused>"])
    tokenizer.save(str(source_directory / "tokenizer.json"))
    assert build_config(source_directory)["model"]["eos_token_id"] == 0
    for name, settings in files.items():
        write_json(source_directory / name, settings)
    model_config = build_config(source_directory)["model"]
    assert (model_config["eos_token_id"], model_config["pad_token_id"]) == ([0, tokenizer.token_to_id("<end>")], 0)


def test_shape_of_cache_batch_axis_is_allowed(source_directory):
    model = make_decoder("    logits =", "    batch_size = Shape <end = 1> (past_keys_0)\n    logits =")
    assert build_config(source_directory, model) == build_config(source_directory)


def test_eos_token_id_excludes_ids_outside_vocabulary(source_directory):
    write_json(source_directory / "generation_config.json", {"eos_token_id": [-1, 5, VOCABULARY_SIZE]})
    assert build_config(source_directory)["model"]["eos_token_id"] == [5]


@pytest.mark.parametrize(
    ("settings", "expected_options", "ignored_setting"),
    [
        ({"top_k": -1}, {"top_k": 0, "top_p": 1.0}, None),
        ({"top_k": VOCABULARY_SIZE + 1, "top_p": 0.9}, {"top_k": 0, "top_p": 0.9}, None),
        ({"top_p": 0}, {"top_k": 1, "top_p": 0}, None),
        ({"num_beams": 3, "length_penalty": 2}, {"num_beams": 3, "length_penalty": 2, "early_stopping": False}, None),
        ({"no_repeat_ngram_size": 2, "min_length": 9}, {"no_repeat_ngram_size": 2, "min_length": 9}, None),
        ({"max_length": 48}, {"max_length": 48}, None),
        ({"max_length": 20, "typical_p": 1.0, "num_beam_groups": 1, "min_p": 0.1}, {}, None),
        ({"do_sample": True, "num_beams": 3}, {"do_sample": True}, "num_beams=3"),
        ({"do_sample": True, "min_p": 0.1}, {"do_sample": True}, "min_p=0.1"),
        ({"num_return_sequences": 2}, {}, "num_return_sequences=2"),
        ({"bad_words_ids": [[3, 4]]}, {}, "bad_words_ids"),
        ({"forced_bos_token_id": 0}, {}, "forced_bos_token_id=0"),
    ],
    ids=str,
)
def test_generation_setting_is_translated_or_reported(source_directory, settings, expected_options, ignored_setting):
    write_json(source_directory / "generation_config.json", settings)
    assert (
        build_config(source_directory)["search"]
        == {"max_length": 64, "past_present_share_buffer": True} | expected_options
    )
    notes = list_genai_notes({"model.onnx": make_decoder()}, ModelAssets(source_directory), Options().rewrite_spec)
    assert [ignored_setting in note for note in notes] == ([True] if ignored_setting else [])


@pytest.mark.parametrize("settings", [{"temperature": -1}, {"top_k": "all"}, {"num_beams": 0}], ids=str)
def test_invalid_generation_setting_is_rejected(source_directory, settings):
    write_json(source_directory / "generation_config.json", settings)
    with pytest.raises(OnnxweldError, match=f"invalid value {next(iter(settings))}="):
        check_servable(ModelAssets(source_directory))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_beams": 2}, "num_beams=2"),
        ({"no_repeat_ngram_size": 3}, "no_repeat_ngram_size=3"),
        ({"rope_scaling": {"long_factor": [2]}, "original_max_position_embeddings": 8}, "LongRoPE"),
    ],
)
def test_speculation_conflict_is_rejected(source_directory, settings, message):
    write_json(source_directory / "config.json", {"n_positions": 64, "eos_token_id": 0} | settings)
    with pytest.raises(OnnxweldError, match=f"--speculate cannot be combined with {message}"):
        build_config(source_directory, speculate=True)


def test_longrope_factor_selection_uses_total_sequence_length(source_directory):
    longrope = {"rope_scaling": {"long_factor": [2]}, "original_max_position_embeddings": 8}
    write_json(source_directory / "config.json", {"n_positions": 64, "eos_token_id": 0} | longrope)
    model = ir.from_onnx_text("""<ir_version: 10, opset_import: ["": 18]>
        g (int64[batch, sequence] position_ids) => (int64 result) {
            last_position = ReduceMax <keepdims = 0> (position_ids)
            result = Identity (last_position) }""")
    add_rope_length_input(model, get_longrope_threshold(ModelAssets(source_directory).config))
    assert model.metadata_props["com.microsoft.genai.original_context_length"] == "8"
    with Session(model) as session:
        for length, expected in ((0, 3), (4, 3), (20, 19)):
            feed = {"position_ids": np.arange(4)[None], "rope_context_length": np.array(length)}
            assert session.run(feed)["result"] == expected


def test_graph_adaptations_are_idempotent_and_removable(source_directory):
    longrope = {"rope_parameters": {"long_factor": [2], "original_max_position_embeddings": 8}}
    write_json(source_directory / "config.json", {"n_positions": 64, "eos_token_id": 0} | longrope)
    write_json(
        source_directory / "generation_config.json",
        {"suppress_tokens": [7, VOCABULARY_SIZE], "bad_words_ids": [[9], [0], [3, 4]]},
    )
    feed = {"input_ids": np.array([[1, 2]]), "attention_mask": np.ones((1, 2), np.int64)}
    feed |= dict.fromkeys(("past_keys_0", "past_values_0"), np.zeros((1, 1, 0, 8), np.float32))
    model = make_decoder()
    with Session(model) as session:
        original_logits = session.run(feed)["logits"]
    for _ in range(2):
        prepare_genai_files({"model.onnx": model}, ModelAssets(source_directory), Options().rewrite_spec)
    assert len(model.graph) == len(make_decoder().graph) + 1
    with Session(model) as session:
        logits = session.run(feed | {"rope_context_length": np.array(2)})["logits"]
    suppressed = np.isin(np.arange(VOCABULARY_SIZE), [7, 9])
    np.testing.assert_array_equal(logits, np.where(suppressed, np.finfo(np.float32).min, original_logits))
    remove_genai_adaptations(model)
    assert not model.metadata_props
    with Session(model) as session:
        np.testing.assert_array_equal(session.run(feed)["logits"], original_logits)


@pytest.mark.real
def test_genai_generation_matches_session(source_directory, tmp_path):
    import onnxruntime_genai as genai

    model = make_decoder()
    ir.save(model, tmp_path / "model.onnx")
    write_genai_files(model, source_directory, tmp_path, "model.onnx")
    genai_model = genai.Model(str(tmp_path))
    tokenizer = genai.Tokenizer(genai_model)
    prompt = tokenizer.apply_chat_template(json.dumps([{"role": "user", "content": "hello there"}]))
    assert prompt == "[hello there]"
    ids = Tokenizer.from_file(str(source_directory / "tokenizer.json")).encode(prompt).ids
    assert list(tokenizer.encode(prompt)) == ids

    generator = genai.Generator(genai_model, genai.GeneratorParams(genai_model))
    generator.append_tokens(ids)
    empty_cache_feed = dict.fromkeys(("past_keys_0", "past_values_0"), np.zeros((1, 1, 0, 8), np.float32))
    with Session(model) as session:
        for _ in range(5):
            generator.generate_next_token()
            feed = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)}
            ids.append(session.run(feed | empty_cache_feed)["logits"][0, -1].argmax())
    assert list(generator.get_sequence(0)) == ids
