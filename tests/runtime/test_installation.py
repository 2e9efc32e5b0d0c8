"""Tests `--python` with virtual environments that contain only ONNX Runtime and NumPy, and that inject faults."""

import importlib.util
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from graphs import build_encoder

import onnxweld

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="creates symbolic links")
FAILING_CUDA_STARTUP_CODE = """
import sys, onnxruntime as ort
real = ort.InferenceSession
def create(model, options, providers, **_):
    if providers[0][0].startswith("CUDA"):
        print("[E:onnxruntime:Default, bridge.cc:1 Load] libcudnn.so.9: no such file", file=sys.stderr, flush=True)
    return real(model, options, ["CPUExecutionProvider"])
ort.InferenceSession, ort.preload_dlls = create, lambda: None
ort.get_available_providers = lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
"""


def create_environment(directory, startup_code="", packages=("onnxruntime", "numpy")):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory], check=True)
    site_packages = Path(sysconfig.get_path("purelib", vars={"base": directory}))
    for name in packages:
        source = Path(importlib.util.find_spec(name).origin).parent
        for path in filter(Path.exists, (source, source.with_suffix(".libs"))):
            (site_packages / path.name).symlink_to(path)
    (site_packages / "start_up.py").write_text(startup_code)
    (site_packages / "start_up.pth").write_text("import start_up")
    return directory / "bin/python"


def test_runtime_version_comes_from_selected_environment(tmp_path):
    python = create_environment(tmp_path, "import onnxruntime; onnxruntime.__version__ = '1.22.1'")
    assert onnxweld.optimize(build_encoder(1), python=python).report.verification.status == "passed"
    with pytest.raises(onnxweld.OnnxweldError, match=r"needs ONNX Runtime 1\.23"):
        onnxweld.optimize(build_encoder(1), python=python, precision="int8")
    assert onnxweld.optimize(build_encoder(1), precision="int8", verify=False).report.quantization.layers


def test_provider_startup_failure_reports_logged_error(tmp_path):
    python = create_environment(tmp_path, FAILING_CUDA_STARTUP_CODE)
    verification = onnxweld.optimize(build_encoder(1), python=python, target="cuda").report.verification
    assert verification.status == "passed"
    assert verification.notes[-1].endswith("cuda is installed but does not start: libcudnn.so.9: no such file")
    with pytest.raises(onnxweld.OnnxweldError, match=r"nothing can be timed on cuda: .* libcudnn"):
        onnxweld.benchmark(build_encoder(1), target="cuda", python=python)


def test_worker_starts_no_thread_without_poll(tmp_path):
    """Simulate Windows, where a thread blocked on standard input hangs the loading of a provider's libraries."""
    startup_without_poll = "import onnxruntime, select, threading; del select.poll; threading.Thread.start = None"
    assert onnxweld.compare(
        build_encoder(1), build_encoder(1), python=create_environment(tmp_path, startup_without_poll)
    ).equal


def test_invalid_interpreter_or_missing_runtime_is_reported(tmp_path):
    with pytest.raises(onnxweld.OnnxweldError, match="--python must name a Python interpreter"):
        onnxweld.optimize(build_encoder(1), python=tmp_path)
    with pytest.raises(onnxweld.OnnxweldError, match=r"has no ONNX Runtime .* No module named 'onnxruntime'"):
        onnxweld.optimize(build_encoder(1), python=create_environment(tmp_path, packages=["numpy"]))
