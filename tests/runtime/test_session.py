import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node
from stored_models import (
    INPUT,
    assert_chain_output,
    make_chain_model,
    make_graph,
    make_linear_model,
    make_model,
    make_weight,
    write_model,
)

from onnxweld.errors import OnnxweldError
from onnxweld.io.load import load_model
from onnxweld.io.save import save_model
from onnxweld.runtime import workers
from onnxweld.runtime.installation import get_available_providers, get_runtime_version
from onnxweld.runtime.session import Session
from onnxweld.runtime.workers import RuntimeFailure

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


@pytest.fixture
def scratch_directory(tmp_path, monkeypatch):
    """The directory that replaces the system's temporary directory."""
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


def assert_linear_output(session, seed=1):
    np.testing.assert_allclose(session.run({"x": INPUT})["y"], INPUT @ make_weight(seed) + 1, atol=1e-4)


def make_infinite_loop_model():
    counter = helper.make_tensor_value_info("i", TensorProto.INT64, [])
    condition_in, condition_out = (
        helper.make_tensor_value_info(name, TensorProto.BOOL, []) for name in ("going", "again")
    )
    nodes = [make_node("Identity", ["going"], ["again"]), make_node("Neg", ["a"], ["b"])]
    loop = make_node(
        "Loop", ["", "yes", "x"], ["y"], body=make_graph(nodes, [counter, condition_in, "a"], [condition_out, "b"])
    )
    return make_model([loop], initializers=[numpy_helper.from_array(np.array(True), "yes")])


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("kind", ["memory", "inline", "external", "inline path", "external path"])
def test_session_loads_weights_from_any_storage(tmp_path, kind, optimize):
    path = write_model(make_chain_model(), tmp_path / "mödel 1.onnx", "w.bin" if "external" in kind else None)
    source = path if "path" in kind else load_model(make_chain_model() if kind == "memory" else path)
    with Session(source, optimize=optimize) as session:
        assert_chain_output(session.run({"x": INPUT})["y"])


@pytest.mark.parametrize("shift", range(4))
def test_file_backed_weights_are_not_copied_at_any_alignment(tmp_path, scratch_directory, shift):
    nodes = [make_node("Add", ["x", "w"], ["a"]), make_node("MatMul", ["w", "a"], ["y"])]
    proto = make_model(nodes, initializers=[numpy_helper.from_array(make_weight(1), "w")])
    proto.producer_name = "p" * (1 + shift)
    with Session(load_model(write_model(proto, tmp_path / "m.onnx"))) as session:
        y = session.run({"x": make_weight(2)})["y"]
        assert [file.stat().st_size for file in scratch_directory.glob("*/*")] == [0]
    np.testing.assert_allclose(y, make_weight(1) @ (make_weight(2) + make_weight(1)), atol=1e-4)
    assert list(scratch_directory.iterdir()) == []


def test_model_runs_after_source_file_is_replaced(tmp_path):
    path = write_model(make_linear_model(1), tmp_path / "m.onnx")
    original = load_model(path)
    with Session(original) as early_session:
        save_model(load_model(make_linear_model(2)), path)
        with pytest.raises(OnnxweldError, match="was changed"):
            early_session.profile({"x": INPUT})
        assert_linear_output(early_session)
    with Session(original) as late_session:
        assert_linear_output(late_session)


def test_lazy_shape_is_visible_to_shape_inference():
    source = load_model(
        make_model([make_node("Reshape", ["x", "to"], ["y"])], ["x"], ["y"], [make_shape_tensor("to", 1)])
    )
    lazy = ir.LazyTensor(lambda: ir.tensor([-1]), ir.DataType.INT64, ir.Shape([1]))
    source.graph.initializers["to"].const_value = lazy
    with Session(source) as session:
        np.testing.assert_array_equal(session.run({"x": INPUT})["y"], INPUT.ravel())
    assert source.graph.initializers["to"].const_value is lazy


def make_shape_tensor(name, *dims):
    return numpy_helper.from_array(np.array(dims), name)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.float16])
@pytest.mark.parametrize("array", [INPUT.T, INPUT[0, 0], INPUT[:0]], ids=["transposed", "scalar", "empty"])
def test_low_precision_floats_round_trip(dtype, array):
    narrow = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes = [make_node("Cast", ["x"], ["wide"], to=TensorProto.FLOAT), make_node("Identity", ["x"], ["y"])]
    wide, x = helper.make_tensor_value_info("wide", TensorProto.FLOAT, None), array.astype(dtype)
    with Session(load_model(make_model(nodes, outputs=["y", wide], dtype=narrow))) as session:
        outputs = session.run({"x": x})
    np.testing.assert_array_equal(outputs["y"], x, strict=True)
    np.testing.assert_array_equal(outputs["wide"], x.astype(np.float32), strict=True)


def test_sequence_output_is_returned_as_list():
    output = helper.make_tensor_sequence_value_info("y", TensorProto.FLOAT, None)
    with Session(
        load_model(make_model([make_node("SequenceConstruct", ["x", "x"], ["y"])], outputs=[output]))
    ) as session:
        np.testing.assert_array_equal(session.run({"x": INPUT})["y"], [INPUT, INPUT])


@pytest.mark.parametrize(("optimize", "operators"), [(False, {"MatMul", "Add"}), (True, {"Gemm"})])
def test_profile_lists_executed_operators(optimize, operators):
    proto = make_linear_model()
    proto.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", TensorProto.FLOAT, INPUT.shape))
    with Session(load_model(proto), optimize=optimize, threads=1) as session:
        seconds = session.profile({"x": INPUT})
        assert set(seconds) == operators and sum(seconds.values()) > 0
        assert [run > 0 for run in session.time({"x": INPUT}, 3)] == [True] * 3
        assert_linear_output(session)


def make_allocating_model(megabytes):
    nodes = [make_node("Expand", ["x", "size"], ["big"]), make_node("ReduceMax", ["big"], ["y"])]
    return load_model(make_model(nodes, initializers=[make_shape_tensor("size", megabytes, 2**18)]))


@linux_only
def test_peak_memory_is_reset_per_session():
    peaks = []
    for megabytes in (60, 1):
        with Session(make_allocating_model(megabytes)) as session:
            session.run({"x": INPUT[0, 0]})
            peaks.append(session.get_peak_memory())
    assert 40e6 < peaks[0] - peaks[1] < 130e6


@linux_only
def test_memory_limit_applies_per_session():
    memory_limit, feed = 20_000_000, {"x": INPUT[0, 0]}
    with (
        Session(make_allocating_model(4000), working_memory=memory_limit) as session,
        pytest.raises(RuntimeFailure, match="alloc"),
    ):
        session.run(feed)
    with Session(make_allocating_model(1), working_memory=memory_limit) as session:
        assert session.run(feed)["y"] == INPUT[0, 0]
    with Session(make_allocating_model(100)) as session:
        assert session.run(feed)["y"] == INPUT[0, 0]


def test_errors_are_single_line_and_worker_is_reused(capfd, scratch_directory):
    with Session(load_model(make_linear_model())) as session:
        worker = session._worker.pid
    with pytest.raises(RuntimeFailure, match=r"^ONNX Runtime failed while loading the model: .*No Op.*Odd\[31m"):
        Session(load_model(make_model([make_node("Odd\x1b[31m", ["x"], ["y"])])))
    with pytest.raises(RuntimeFailure, match="provider 'abacus' is not available"):
        Session(load_model(make_linear_model()), provider="abacus")
    with Session(load_model(make_linear_model())) as session:
        with pytest.raises(
            RuntimeFailure, match=r"while running the model: .*MatMul dimension mismatch$"
        ) as error_info:
            session.run({"x": INPUT.T})
        assert "::" not in str(error_info.value) and ".h:" not in str(error_info.value)
        assert_linear_output(session)
        assert session._worker.pid == worker
    assert capfd.readouterr() == ("", "") and list(scratch_directory.iterdir()) == []


@pytest.mark.parametrize(
    ("signal_number", "expected_message"), [(signal.SIGSEGV, "Segmentation fault"), (signal.SIGKILL, "lack of memory")]
)
def test_worker_crash_raises_runtime_failure(signal_number, expected_message):
    with Session(load_model(make_infinite_loop_model())) as session:
        threading.Timer(0.05, os.kill, (session._worker.pid, signal_number)).start()
        with pytest.raises(RuntimeFailure, match=f"crashed while running the model: .*{expected_message}"):
            session.run({"x": INPUT})
        with pytest.raises(RuntimeFailure, match="already stopped"):
            session.run({"x": INPUT})
    with Session(load_model(make_linear_model())) as session:
        assert_linear_output(session)


def test_timeout_raises_runtime_failure():
    with (
        Session(load_model(make_infinite_loop_model()), timeout=0.1) as session,
        pytest.raises(RuntimeFailure, match="hung"),
    ):
        session.run({"x": INPUT})


def test_garbage_collected_session_stops_worker():
    worker = Session(load_model(make_linear_model()))._worker.pid
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)


def test_concurrent_sessions_share_model():
    source = load_model(make_linear_model())

    def run_and_compare(_):
        with Session(source) as session:
            assert_linear_output(session)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run_and_compare, range(12)))


def is_running(pid):
    try:
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


@linux_only
def test_worker_exits_with_parent_that_does_not_import_onnxruntime(tmp_path, scratch_directory):
    script = """
import os, sys, threading, numpy, pathlib
from onnxweld.io.load import load_model
from onnxweld.runtime.session import Session
from onnxweld.runtime.installation import get_runtime_version
session = Session(load_model(pathlib.Path(sys.argv[1])))
get_runtime_version()
threading.Timer(0.1, lambda: print(session._worker.pid, "onnxruntime" in sys.modules, flush=True)).start()
session.run({"x": numpy.ones(1, "f")})
"""
    command = [sys.executable, "-c", script, write_model(make_infinite_loop_model(), tmp_path / "m.onnx")]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=os.environ | {"TMPDIR": str(scratch_directory)}
    ) as parent:
        pid, imported = parent.stdout.readline().split()
        parent.kill()
    deadline = time.monotonic() + 30
    while is_running(int(pid)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert imported == b"False" and list(scratch_directory.glob("onnxweld-*")) == []


def test_version_and_providers_match_installation():
    assert get_runtime_version() == tuple(int(part) for part in onnxruntime.__version__.split(".")[:2])
    assert {"cpu"} <= get_available_providers() <= {"cpu", "cuda", "dml", "webgpu"}


def test_missing_model_file_is_reported():
    with pytest.raises(OnnxweldError, match=r"absent\.onnx: no such file"):
        Session(Path("absent.onnx"))


@pytest.mark.parametrize(("user_setting", "expected"), [(None, "1"), ("0", "0")])
def test_worker_disables_telemetry_by_default(user_setting, expected, monkeypatch):
    def start(*_, env, **__):
        raise LookupError(env["ORT_DISABLE_TELEMETRY"])

    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    if user_setting:
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", user_setting)
    monkeypatch.setattr(workers.subprocess, "Popen", start)
    with pytest.raises(LookupError, match=expected):
        workers.Worker()
