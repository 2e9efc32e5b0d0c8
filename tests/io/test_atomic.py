"""Tests that the files of an output are written atomically."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from graphs import Graph, build_decoder, build_encoder

import onnxweld
from onnxweld.io import weights
from onnxweld.io.atomic import open_transaction
from onnxweld.io.save import save_model


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").mkdir()
    onnx.save(build_encoder(1), tmp_path / "in/model.onnx")
    (tmp_path / "in/tokenizer.json").write_text("{}")
    return tmp_path / "in"


def test_invalid_report_path_leaves_input_unmodified(source, tmp_path):
    before = read_files(tmp_path)
    with pytest.raises(onnxweld.OnnxweldError, match="is not a directory"):
        onnxweld.optimize_files(source, source, report=source / "tokenizer.json/page.html", verify=False)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("failing_filename", ["tokenizer.json", "page.html", "model.onnx"])
def test_failed_commit_rolls_back_all_files(failing_filename, source, tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    for name in ("model.onnx", "tokenizer.json"):
        (tmp_path / "out" / name).write_text("earlier")
    before, rename, failures = read_files(tmp_path), Path.replace, [OSError(28, "No space left on device")]

    def replace(temporary_path, destination):
        if destination.name == failing_filename and failures:
            raise failures.pop()
        return rename(temporary_path, destination)

    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(onnxweld.OnnxweldError, match="o space left"):
        onnxweld.optimize_files(source, tmp_path / "out", report=tmp_path / "page.html", verify=False)
    assert read_files(tmp_path) == before


def test_unverified_result_does_not_replace_input(tmp_path):
    graph = Graph()
    onnx.save(
        graph.model(y=graph.op("Mystery", graph.input("x", [2]) * 1.0, domain="elsewhere")), path := tmp_path / "m.onnx"
    )
    before = read_files(tmp_path)
    with pytest.raises(onnxweld.OnnxweldError, match="is the input"):
        onnxweld.optimize_files(path, path)
    assert read_files(tmp_path) == before


def test_concurrent_writers_produce_consistent_output(tmp_path):
    def make_model(version):
        graph = Graph()
        proto = graph.model(y=graph.input("x", [1, 64]) @ np.full((64, 64), version, np.float32))
        proto.doc_string = str(version)
        return ir.from_proto(proto)

    with ThreadPoolExecutor(2) as pool:
        for _ in range(40):
            list(pool.map(lambda version: save_model(make_model(version), tmp_path / "m.onnx", external=True), (1, 2)))
            written = onnx.load(tmp_path / "m.onnx")
            assert (onnx.numpy_helper.to_array(written.graph.initializer[0]) == int(written.doc_string)).all()
    assert len(read_files(tmp_path)) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("external", [False, True])
def test_input_is_closed_before_replacement_on_windows(external, tmp_path, monkeypatch):
    save_model(ir.from_proto(build_decoder(1, width=128)), path := tmp_path / "model.onnx", external=external)
    rename, replaced = Path.replace, []

    def replace(temporary_path, destination):
        open_paths = [str(link.resolve()) for link in Path("/proc/self/fd").iterdir()]
        assert str(destination) not in open_paths + Path("/proc/self/maps").read_text().split()
        replaced.append(destination)
        return rename(temporary_path, destination)

    monkeypatch.setattr(weights, "CAN_REPLACE_OPEN_FILES", False)
    monkeypatch.setattr(Path, "replace", replace)
    assert onnxweld.optimize_files(path, path)[path].verification.status == "passed"
    assert path in replaced


def test_lock_file_serializes_writers_if_directory_cannot_be_locked(tmp_path, monkeypatch):
    def reject_descriptor(*_, **__):
        raise PermissionError

    monkeypatch.setattr(filelock, "lock_descriptor", reject_descriptor)
    competing_lock = filelock.FileLock(tmp_path / ".onnxweld.lock", blocking=False)
    with open_transaction([tmp_path / "output"]), pytest.raises(filelock.Timeout):
        competing_lock.acquire()
    with competing_lock:
        assert competing_lock.is_locked
