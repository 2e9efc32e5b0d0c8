import json
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from graphs import (
    Graph,
    assert_close,
    assert_equivalent,
    build_decoder,
    build_encoder,
    make_random_feed,
    make_token_feeds,
    run_model,
)

from onnxweld.cli import main


@pytest.fixture
def onnxweld(tmp_path, monkeypatch, capsys):
    """A function that runs the command in a directory with in.onnx, and returns its exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    onnx.save(build_encoder(), "in.onnx")

    def run_command(arguments):
        monkeypatch.setattr(sys, "argv", ["onnxweld", *arguments.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command


def test_optimize_writes_model_and_summary(onnxweld):
    exit_code, stdout, _ = onnxweld("optimize in.onnx -o out.onnx")

    assert exit_code == 0
    assert all(text in stdout for text in ("attention 2/2", "nodes", "largest error", " ms -> ", "--skip-padding"))
    assert_equivalent(build_encoder(), onnx.load("out.onnx"), make_token_feeds(build_encoder()))


def test_directory_output_copies_assets_and_writes_html_report(onnxweld, tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "in.onnx").rename("source/model.onnx")
    (tmp_path / "source/config.json").write_text("{}")

    exit_code, stdout, _ = onnxweld("optimize source -o fast --json --report page.html")

    report = json.loads(stdout)
    assert (exit_code, report["verification"]["status"], len(report["attention"])) == (0, "passed", 2)
    assert sorted(path.name for path in (tmp_path / "fast").iterdir()) == ["config.json", "model.onnx"]
    assert "MatMul" in (tmp_path / "page.html").read_text()


def test_external_weights_are_written_to_output_directory(onnxweld, tmp_path):
    graph = Graph()
    model = graph.model(y=graph.input("x", ["batch", 128]) @ graph.weight(128, 128))
    feed = make_random_feed(model)
    [expected] = run_model(model, feed)
    onnx.save(model, "in.onnx", save_as_external_data=True, location="weights")

    onnxweld("optimize in.onnx -o output/out.onnx")
    (tmp_path / "weights").unlink()

    assert (tmp_path / "output/out.onnx_data").stat().st_size >= 128 * 128 * 4
    assert_close(expected, run_model(onnx.load("output/out.onnx"), feed)[0])


def test_in_place_output_is_deterministic(onnxweld, tmp_path):
    onnxweld("optimize in.onnx -o other.onnx")
    onnxweld("optimize in.onnx -o in.onnx")
    assert (tmp_path / "in.onnx").read_bytes() == (tmp_path / "other.onnx").read_bytes()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (b"<html>", "ONNX"),
    ],
)
@pytest.mark.parametrize("command", ["optimize bad.onnx -o in.onnx", "inspect bad.onnx", "compare in.onnx bad.onnx"])
def test_invalid_model_prints_one_line_error(onnxweld, tmp_path, command, content, cause):
    if content is not None:
        (tmp_path / "bad.onnx").write_bytes(content)

    exit_code, stdout, stderr = onnxweld(command)

    assert (exit_code, stdout, len(stderr.splitlines())) == (2, "", 1)
    assert cause in stderr
    assert onnx.load("in.onnx") == build_encoder()


def test_inspect_describes_attention(onnxweld):
    onnx.save(build_decoder(window=5), "decoder.onnx")

    _, stdout, _ = onnxweld("inspect decoder.onnx")
    layer = json.loads(onnxweld("inspect decoder.onnx --json")[1])["attention"][0]

    assert "causal + window 5 + key padding" in stdout
    assert (layer["heads"], layer["kv_heads"], layer["head_size"], layer["scale"]) == (4, 2, 16, 0.25)


def test_inspect_explains_refusal_and_escapes_node_names(onnxweld):
    graph = Graph()
    model = graph.model(y=graph.Softmax(graph.Relu(graph.input("x", ["batch", 4]))))
    model.graph.node[1].name = "[bold]\x1b[2Jgate"
    onnx.save(model, "router.onnx")

    _, stdout, _ = onnxweld("inspect router.onnx")

    assert r"Softmax '[bold]\x1b[2Jgate' is not fused" in stdout
    assert "\x1b" not in stdout
    assert "a product of queries and keys" in stdout
    assert "Relu" in stdout


def test_compare_exits_with_one_on_mismatch(onnxweld):
    onnx.save(build_encoder(seed=1), "other.onnx")
    onnxweld("optimize in.onnx -o out.onnx --no-verify")

    assert onnxweld("compare in.onnx out.onnx")[0] == 0
    exit_code, stdout, _ = onnxweld("compare in.onnx other.onnx --json")
    assert (exit_code, json.loads(stdout)["outputs"][0]["output"]) == (1, "last_hidden_state")


def test_bench_error_names_model_that_fails_to_load(onnxweld):
    broken = build_encoder()
    next(node for node in broken.graph.node if node.op_type == "Softmax").op_type = "Unheard"
    onnx.save(broken, "broken.onnx")

    exit_code, _, stderr = onnxweld("bench in.onnx broken.onnx --seconds 0.01")

    assert exit_code == 2
    assert "broken.onnx: ONNX Runtime failed while loading" in stderr


def test_bench_times_decoder_prefill_and_decode_step(onnxweld):
    onnx.save(build_decoder(), "decoder.onnx")

    exit_code, stdout, _ = onnxweld("bench decoder.onnx decoder.onnx --seconds 0.01 --profile --json")

    rows = json.loads(stdout)
    assert exit_code == 0
    assert [row["inputs"] for row in rows[::2]] == ["input_ids 1x128", "input_ids 1x1, a cache of 128"]
    assert rows[1]["speedup"] == rows[0]["median_ms"] / rows[1]["median_ms"]
    assert "Softmax" in rows[0]["operators"]


def test_help_does_not_import_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "onnxweld", "optimize", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)

    assert "--precision" in process.stdout
    assert "numpy" not in process.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(
    ("arguments", "exit_code"), [("inspect in.onnx", 2), ("optimize in.onnx -o out.onnx --no-verify", 3)]
)
def test_stdout_write_failure_prints_one_line_error(onnxweld, arguments, exit_code):
    with Path("/dev/full").open("w") as full_device:
        process = subprocess.run(
            [sys.executable, "-m", "onnxweld", *arguments.split()], stdout=full_device, stderr=subprocess.PIPE
        )
    assert (process.returncode, b"Traceback" in process.stderr, b"o space left" in process.stderr) == (
        exit_code,
        False,
        True,
    )
    assert Path("out.onnx").exists() == (exit_code == 3)


def test_summary_lists_assumptions_and_ineffective_options(onnxweld):
    exit_code, stdout, _ = onnxweld("optimize in.onnx -o out.onnx --no-verify --padding right --activations tensor")
    assert exit_code == 0
    assert "assumes      attention_mask holds only 0 and 1" in stdout
    assert "NO EFFECT    --padding right" in stdout and "NO EFFECT    --activations tensor" in stdout


def test_outputs_and_dim_options_are_parsed(onnxweld):
    exit_code, stdout, _ = onnxweld(
        "optimize in.onnx -o out.onnx --no-verify --outputs last_hidden_state --dim batch=2"
    )
    assert (exit_code, "--outputs last_hidden_state, --dim batch=2" in stdout) == (0, True)
    exit_code, _, stderr = onnxweld("optimize in.onnx -o out.onnx --dim batch")
    assert (exit_code, "NAME=N" in stderr) == (2, True)
