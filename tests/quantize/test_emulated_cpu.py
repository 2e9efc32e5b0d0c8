"""u8 x s8 products saturate on x86 without VNNI. Newer CPUs do not show this, so QEMU emulates a Haswell."""

import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx_ir as ir
import pytest
from quantize.models import (
    build_linear,
    compute_norm_error,
    make_normal,
    make_samples,
    parse_model,
    quantize_model,
    run_ir_model,
)

from onnxweld.io.save import save_model
from onnxweld.quantize import quantizer
from onnxweld.quantize.schemes import PER_BLOCK

QEMU = shutil.which("qemu-x86_64")
RUNNER_SCRIPT = """
import sys, numpy as np, onnxruntime as ort
x = np.load("x.npy")
for name in sys.argv[1:]:
    session = ort.InferenceSession(name + ".onnx")
    np.save(name, np.hstack([session.run(None, {"x": part})[0] for part in (x[:, :1], x[:, 1:])]))
"""


@pytest.mark.real
@pytest.mark.skipif(not QEMU or platform.machine() != "x86_64", reason="needs qemu-user on x86-64")
def test_no_scheme_saturates_on_avx2(tmp_path, monkeypatch):
    # The inputs are at the top of their range, and adjacent weights are large and have equal signs.
    weight, x = 1 + make_normal(0, 128, 32, scale=0.05), 1 + make_normal(1, 1, 20, 128, scale=0.05)
    weight[:, ::2] *= -1
    samples, scales = make_samples(x=1 + make_normal(2, 3, 100, 128, scale=0.05)), np.abs(weight).max(axis=0) / 127
    text = "g (float[b, s, 128] x) => (float[b, s, 32] y) { y = com.microsoft.DynamicQuantizeMatMul(x, w, s) }"
    models: dict[str, ir.Model] = {
        "unbounded": parse_model(text, w=np.rint(weight / scales).astype(np.int8), s=scales),
        "token": quantize_model(build_linear(weight), samples, max_error=1.0)[0],
        "rotated": quantize_model(build_linear(weight), None)[0],
        "tensor": quantize_model(build_linear(weight), None, activations="tensor")[0],
        "int4": quantize_model(build_linear(weight), None, precision="int4")[0],
    }
    monkeypatch.setattr(quantizer, "get_initial_plan", lambda candidates: dict.fromkeys(candidates, PER_BLOCK))
    models["block"], report = quantize_model(build_linear(weight), samples, max_error=1.0)
    assert [layer.form for layer in report.layers] == ["int8 per block"]
    for name, model in models.items():
        save_model(model, tmp_path / f"{name}.onnx")
    np.save(tmp_path / "x.npy", x)
    subprocess.run([QEMU, "-cpu", "Haswell", sys.executable, "-c", RUNNER_SCRIPT, *models], cwd=tmp_path, check=True)
    errors = {name: compute_norm_error(np.load(tmp_path / f"{name}.npy"), x @ weight) for name in models}
    assert errors.pop("unbounded") > 0.2, "the emulated CPU does not saturate, so this test is vacuous"
    assert max(errors.values()) < 0.02, errors


@pytest.mark.real
@pytest.mark.skipif(not QEMU or platform.machine() != "x86_64", reason="needs qemu-user on x86-64")
def test_asymmetric_int4_matches_native_for_single_token_on_avx2(tmp_path):
    """Use a different range for each block, so that reading another block's zero point changes the output."""
    weight = make_normal(0, 512, 96) + np.repeat(make_normal(1, 16, 96, scale=2), 32, axis=0)
    x = make_normal(2, 1, 5, 512)
    for in_features in (512, 192, 32):  # an even block count, an odd one, and one small block
        directory = tmp_path / str(in_features)
        directory.mkdir()
        model = quantize_model(build_linear(weight[:in_features]), None, precision="int4")[0]
        save_model(model, directory / "int4.onnx")
        np.save(directory / "x.npy", x[..., :in_features])
        subprocess.run(
            [QEMU, "-cpu", "Haswell", sys.executable, "-c", RUNNER_SCRIPT, "int4"], cwd=directory, check=True
        )
        emulated, native = np.load(directory / "int4.npy"), run_ir_model(model, x=x[..., :in_features])
        assert max(compute_norm_error(emulated[:, token], native[:, token]) for token in range(5)) < 0.02, in_features
