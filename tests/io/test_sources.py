import json
import shutil

import huggingface_hub
import pytest
from stored_models import make_linear_model, write_model

from onnxweld.clients.directory import map_companion_files, resolve_output_paths, stage_companion_files
from onnxweld.errors import OnnxweldError
from onnxweld.io.atomic import open_transaction
from onnxweld.io.load import load_model
from onnxweld.sources.locate import locate_source

COMPANIONS = ["1_Pooling/config.json", "2_Dense/model.safetensors", "config.json", "modules.json", "tokenizer.json"]
VARIANTS = [f"onnx/model{suffix}.onnx" for suffix in ("", "_fp16", "_quantized", "_q4f16", "_O3", "_qint8_avx512_vnni")]


def copy_companions(source, output):
    with open_transaction(list(map_companion_files(source, output).values())) as transaction:
        stage_companion_files(source, output, transaction)


def create_files(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    return root


def get_relative_names(paths, root):
    return sorted(path.relative_to(root).as_posix() for path in paths)


def list_files(root):
    return get_relative_names(filter(lambda path: path.is_file(), root.rglob("*")), root)


@pytest.mark.parametrize(
    ("file_names", "expected_models"),
    [
        ([*VARIANTS, "model.safetensors"], ["onnx/model.onnx"]),
        (["decoder_merged.onnx", "encoder.onnx", "encoder_int8.onnx"], ["decoder_merged.onnx", "encoder.onnx"]),
        (["model_fp16.onnx", "model_q4.onnx"], ["model_fp16.onnx"]),
        (["model_quantized.onnx"], ["model_quantized.onnx"]),
        (["model.onnx", "fast/model.onnx", "._model.onnx"], ["model.onnx"]),
        (["text_encoder/model.onnx", "unet/model.onnx"], ["text_encoder/model.onnx", "unet/model.onnx"]),
        (["model.safetensors", "fast/model.onnx"], []),
    ],
)
def test_models_are_selected_from_directory(tmp_path, file_names, expected_models):
    source = locate_source(create_files(tmp_path, file_names))
    assert source.root == tmp_path and get_relative_names(source.models, tmp_path) == expected_models


@pytest.mark.parametrize(
    ("file_names", "message"),
    [
        (["pytorch_model.bin"], "holds no .onnx file"),
        (["model_q4.onnx", "model_int8.onnx"], "name one of 'model_int8.onnx', 'model_q4.onnx'"),
        ([f"voice{i}.onnx" for i in range(20)], "holds 20 models"),
    ],
)
def test_ambiguous_directory_is_refused(tmp_path, file_names, message):
    with pytest.raises(OnnxweldError, match=message):
        locate_source(create_files(tmp_path, file_names))


@pytest.mark.parametrize("source_path", ["", "onnx", "onnx/model.onnx"])
def test_output_directory_mirrors_source(tmp_path, source_path):
    unrelated_names = ["README.md", "credentials.json", "model.safetensors", "runs/config.json"]
    root, output = create_files(tmp_path / "in [1]", [*VARIANTS, *COMPANIONS, *unrelated_names]), tmp_path / "out"
    source = locate_source(root / source_path)
    assert resolve_output_paths(source, output) == {root / "onnx/model.onnx": output / "onnx/model.onnx"}
    assert not output.exists()
    copy_companions(source, output)
    assert list_files(output) == COMPANIONS
    assert (output / "config.json").read_text() == "config.json"


def test_single_file_selects_sibling_companions(tmp_path, monkeypatch):
    monkeypatch.chdir(create_files(tmp_path, ["a.onnx", "a.onnx.json", "b.onnx", "b.onnx.json", "vocab.txt"]))
    source = locate_source("a.onnx")
    assert get_relative_names(source.companions, tmp_path) == ["a.onnx.json", "vocab.txt"]
    assert resolve_output_paths(source, tmp_path / "new" / "c.onnx") == {
        tmp_path / "a.onnx": tmp_path / "new" / "c.onnx"
    }
    copy_companions(source, tmp_path / "new" / "c.onnx")
    assert not (tmp_path / "new").exists()


def test_output_may_be_source_directory(tmp_path):
    source = locate_source(create_files(tmp_path, ["model.onnx", "config.json"]))
    assert resolve_output_paths(source, tmp_path) == {tmp_path / "model.onnx": tmp_path / "model.onnx"}
    copy_companions(source, tmp_path)
    assert (tmp_path / "config.json").read_text() == "config.json"


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("one.onnx", "has several parts"),
        ("file", "is not a directory"),
        ("file/below", "is not a directory"),
        ("blocked", "not a regular file"),
        ("in/onnx", "another part of the input"),
    ],
)
def test_unwritable_output_is_refused(tmp_path, output, message):
    create_files(tmp_path, ["in/a.onnx", "in/onnx/a.onnx", "file", "blocked/a.onnx/x"])
    with pytest.raises(OnnxweldError, match=message):
        resolve_output_paths(locate_source(tmp_path / "in"), tmp_path / output)


def test_companion_symlink_outside_source_is_refused(tmp_path):
    create_files(tmp_path, ["in/model.onnx", "private"])
    (tmp_path / "in/config.json").symlink_to(tmp_path / "private")
    for step in (resolve_output_paths, copy_companions):
        with pytest.raises(OnnxweldError, match="link to outside its"):
            step(locate_source(tmp_path / "in"), tmp_path / "out")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A mock of the Hub that serves org/name. The value is the snapshot directory that receives downloads."""
    remote = create_files(tmp_path / "remote", [*VARIANTS, *COMPANIONS, "README.md", "model.safetensors"])
    write_model(make_linear_model(), remote / "onnx/model.onnx", "model.onnx_data")
    snapshot = tmp_path / "cache/models--org--name/snapshots/0123"

    def list_repo_files(repo, revision):
        if repo != "org/name":
            raise ConnectionError("no route")
        (remote / "config.json").write_text(json.dumps({"revision": revision}))
        return list_files(remote)

    def download_file(_, name, revision):
        assert json.loads((remote / "config.json").read_text())["revision"] == revision
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(remote / name, snapshot / name)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_repo_files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return snapshot


@pytest.mark.parametrize(("name", "revision"), [("org/name@v2", None), ("org/name", "v2")])
def test_revision_is_passed_to_hub(hub, name, revision):
    source = locate_source(name, revision=revision)
    assert json.loads((source.root / "config.json").read_text()) == {"revision": "v2"}
    assert (source.name, source.commit) == ("org/name", "0123")


def test_only_selected_files_are_downloaded(hub):
    source = locate_source("org/name")
    assert list_files(hub) == sorted([*COMPANIONS, "onnx/model.onnx", "onnx/model.onnx_data"])
    assert source.root == hub and get_relative_names(source.companions, hub) == COMPANIONS
    assert len(load_model(*source.models).graph) == 2


def test_single_hub_file_is_downloaded(hub):
    assert locate_source("org/name/onnx/model_fp16.onnx").models == (hub / "onnx/model_fp16.onnx",)
    assert list_files(hub) == sorted([*COMPANIONS, "onnx/model_fp16.onnx"])
    with pytest.raises(OnnxweldError, match="no such file here or on the Hugging Face Hub"):
        locate_source("org/name/onnx/absent.onnx")


def test_checkpoint_is_downloaded_without_onnx(hub, tmp_path):
    shutil.rmtree(tmp_path / "remote/onnx")
    assert locate_source("org/name").models == ()
    assert list_files(hub) == sorted([*COMPANIONS, "model.safetensors"])


def write_shard_index(directory, shard_names):
    index = {"weight_map": {f"weight_{index}": name for index, name in enumerate(shard_names)}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))


def test_shard_names_come_from_weight_map(hub, tmp_path):
    remote = tmp_path / "remote"
    shutil.rmtree(remote / "onnx")
    (remote / "model.safetensors").rename(remote / "consolidated.safetensors")
    shard_names = [f"model.safetensors-0000{index}-of-00002.safetensors" for index in (1, 2)]
    write_shard_index(create_files(remote, shard_names), shard_names)
    assert locate_source(remote).models == locate_source("org/name").models == ()
    assert list_files(hub) == sorted([*COMPANIONS, *shard_names, "model.safetensors.index.json"])


@pytest.mark.parametrize(
    ("shard_names", "message"),
    [
        (["a.safetensors"], "'a.safetensors', which is missing"),
        (["../a.safetensors"], "no .safetensors file of"),
        ([], "weight_map"),
    ],
)
def test_invalid_shard_index_is_refused(tmp_path, shard_names, message):
    write_shard_index(tmp_path, shard_names)
    with pytest.raises(OnnxweldError, match=message):
        locate_source(tmp_path)


def test_cache_is_used_when_hub_is_unreachable(hub, tmp_path):
    repo = create_files(tmp_path / "cache/models--org--cached", [f"snapshots/{'a' * 40}/onnx/model.onnx", "refs/main"])
    (repo / "refs/main").write_text("a" * 40)
    assert locate_source("org/cached").models == (repo / "snapshots" / ("a" * 40) / "onnx/model.onnx",)


@pytest.mark.parametrize("name", ["model.onnx", "models/bert.onnx", "./org/name", "../bert", "/absent/x", "a b", ""])
def test_missing_path_is_not_reported_as_hub_error(hub, name):
    with pytest.raises(OnnxweldError, match=r"^no such file or directory"):
        locate_source(name)


def test_ambiguous_name_reports_path_and_hub_errors(hub):
    with pytest.raises(OnnxweldError, match=r"'models/bert' is no local file or directory, and .* Hub .*no route"):
        locate_source("models/bert")


@pytest.mark.real
def test_model_is_downloaded_from_hub():
    source = locate_source("Xenova/all-MiniLM-L6-v2")
    assert get_relative_names(source.models, source.root) == ["onnx/model.onnx"]
    assert source.root / "tokenizer.json" in source.companions
    assert load_model(*source.models).graph.inputs[0].name == "input_ids"
