"""Runs on the WebGPU provider. Prompts have fewer than 32 tokens: from 32, its flash kernel is wrong on lavapipe."""

from functools import partial

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from graphs import (
    Graph,
    assert_close,
    build_decoder,
    build_encoder,
    get_onnx_type,
    make_token_feed,
    make_token_feeds,
    run_model,
)
from quantize.models import build_linear, make_normal, make_samples, quantize_model
from targets.providers import MODELS, assert_outputs_match, create_webgpu_session

import onnxweld
from onnxweld.config.options import Options
from onnxweld.graph.nodes import F16
from onnxweld.runtime.installation import get_runtime_version
from onnxweld.runtime.session import Session
from onnxweld.targets import CAPTURABLE_OPS, resolve_target

pytestmark = pytest.mark.real
WEBGPU = resolve_target(Options(target="webgpu").rewrite_spec, get_runtime_version())
WIDTH = 16  # of the mask and the cache


@pytest.mark.parametrize("name", MODELS)
def test_outputs_match_cpu(name):
    model = MODELS[name]()
    session = create_webgpu_session(onnxweld.optimize(model, verify=False, target="webgpu").model)
    assert_outputs_match(model, partial(session.run, None), make_token_feeds(model))


@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
@pytest.mark.parametrize("width", [32, 64, 192])
def test_reduced_precision_outputs_match_cpu(precision, width):
    model = build_decoder(layers=1, width=width)
    optimized = onnxweld.optimize(model, verify=False, target="webgpu", precision=precision).model
    feed = make_token_feed(model, 2, 5, 3, "none")
    expected_logits, actual_logits = run_model(optimized, feed)[0], create_webgpu_session(optimized).run(None, feed)[0]
    assert np.linalg.norm(actual_logits - expected_logits) < 0.01 * np.linalg.norm(expected_logits)


@pytest.mark.parametrize(("fastest_index", "expected_flags"), [(0, ()), (1, ("--precision fp16",))])
def test_fast_selects_fp16_only_if_faster_on_provider(tmp_path, monkeypatch, fastest_index, expected_flags):
    timed_providers, providers, is_fp16, initialize = set(), {}, {}, Session.__init__

    def fake_time(session, feed, repeats):
        """Run on the real provider, and report the time that makes model `fastest_index` the faster one."""
        session.run(feed)
        timed_providers.add(providers[session])
        return [0.001 if is_fp16[session] == bool(fastest_index) else 0.002] * repeats

    def record_session(session, model, **settings):
        providers[session] = settings.get("provider")
        is_fp16[session] = any(value.dtype == F16 for value in model.graph.initializers.values())
        initialize(session, model, **settings)

    monkeypatch.setattr(Session, "__init__", record_session)
    monkeypatch.setattr(Session, "time", fake_time)
    model = build_encoder(layers=1)
    np.savez(tmp_path / "texts.npz", **make_token_feed(model, 9, 12, padding="none"))
    report = onnxweld.optimize(model, fast=True, target="webgpu", samples=tmp_path / "texts.npz", shapes="1x8").report
    assert (report.chosen, timed_providers, report.verification.status) == (expected_flags, {"webgpu"}, "passed")


def test_quantization_tuning_and_benchmark_use_provider(monkeypatch):
    session_providers, original_init = [], Session.__init__
    monkeypatch.setattr(
        Session,
        "__init__",
        lambda *args, **kwargs: session_providers.append(kwargs.get("provider")) or original_init(*args, **kwargs),
    )
    result = onnxweld.optimize(build_decoder(1), target="webgpu", tune=True, shapes=["1x8"])
    assert result.report.tuning and result.report.speed and not result.report.verification.notes

    session_providers.clear()
    _, summary = quantize_model(
        build_linear(make_normal(0, 64, 64)), make_samples(x=make_normal(1, 30, 9, 64)), WEBGPU, provider="webgpu"
    )
    assert 0 < summary.error < 0.001
    assert "webgpu" in session_providers

    [measurement] = onnxweld.benchmark(result.model, target="webgpu", shapes=["1x8"], seconds=0.1)
    assert measurement.median_ms > 0


def upload_array(session, array, value=None):
    value = value or session.create_ortvalue_from_shape_and_type(array.shape, array.dtype.type, "webgpu", 0)
    ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(array))], [value])
    return value


def download_array(value):
    host = ort.OrtValue.ortvalue_from_numpy(np.zeros(value.shape(), np.float32))
    ort.copy_tensors([value], [host])
    return host.numpy().copy()


def bind_buffers(session, inputs, logits):
    """Return an I/O binding in which each present output shares the buffer of its past input."""
    binding = session.io_binding()
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    for output in session.get_outputs():
        binding.bind_ortvalue_output(output.name, inputs.get(output.name.replace("present", "past_key_values"), logits))
    return binding


@pytest.mark.parametrize(("window", "last_logits"), [(None, False), (None, True), (4, False)])
@pytest.mark.parametrize("lengths", [[5], [5, 2, 3]], ids=str)
def test_captured_graph_decoding_matches_cpu(lengths, window, last_logits):
    model, lengths, batch = build_decoder(window=window), np.array(lengths), len(lengths)
    options = {"target": "webgpu", "graph_capture": True, "padding": "right", "last_logits": last_logits}
    captured = onnxweld.optimize(model, verify=False, **options).model
    session = create_webgpu_session(captured, cpu_fallback=False, enableGraphCapture="1")
    full_feed = make_token_feed(model, batch, WIDTH, padding="none")
    expected, rows = run_model(model, full_feed)[0], np.arange(batch)

    def make_step_feed(positions, counts):
        ids, mask = full_feed["input_ids"][rows[:, None], positions], np.arange(WIDTH) < counts[:, None]
        return {"input_ids": ids, "position_ids": positions, "attention_mask": mask.astype(np.int64)}

    def prepare_binding(feed):
        inputs = cache | {name: upload_array(session, array) for name, array in feed.items()}
        shape = (batch, 1 if last_logits else feed["input_ids"].shape[1], expected.shape[2])
        logits = upload_array(session, np.zeros(shape, np.float32))
        return inputs, logits, bind_buffers(session, inputs, logits)

    pasts = [name for name in full_feed if name.startswith("past")]
    cache = {name: upload_array(session, np.zeros((batch, 2, WIDTH, 16), np.float32)) for name in pasts}
    _, logits, binding = prepare_binding(make_step_feed(np.tile(np.arange(lengths.max()), (batch, 1)), lengths))
    uncaptured = ort.RunOptions()
    uncaptured.add_run_config_entry("gpu_graph_id", "-1")
    session.run_with_iobinding(binding, uncaptured)
    assert_close(expected[rows, lengths - 1], download_array(logits)[rows, 0 if last_logits else lengths - 1])

    inputs, logits, binding = prepare_binding(make_step_feed(lengths[:, None], lengths + 1))
    for position in (lengths + step for step in range(6)):  # the first steps record, and the others replay
        for name, array in make_step_feed(position[:, None], position + 1).items():
            upload_array(session, array, inputs[name])
        session.run_with_iobinding(binding)
        assert_close(expected[rows, position], download_array(logits)[:, 0])


@pytest.mark.parametrize("dtype", CAPTURABLE_OPS, ids=lambda dtype: dtype.name)
def test_capturable_operators_need_no_cpu_fallback(dtype):
    for name in sorted(CAPTURABLE_OPS[dtype]):
        graph = Graph(opset=21)
        x, indices = graph.input("x", [2, 2], dtype.numpy()), graph.input("indices", [2, 2], np.int64)
        extra_operands = {"Expand": [[3, 2, 2]], "Reshape": [[4]], "Tile": [[2, 2]], "Unsqueeze": [[0]], "CumSum": [1]}
        extra_operands |= {"Slice": [[0], [1]]} | dict.fromkeys(["Gather", "GatherElements", "GatherND"], (indices,))
        operands = [x, *extra_operands.get(name, [x] * (onnx.defs.get_schema(name, 21).min_input - 1))]
        if name == "Where":
            operands[0] = graph.input("condition", [2, 2], bool)
        settings = {"Cast": {"to": get_onnx_type(np.int32)}, "Concat": {"axis": 0}, "Split": {"num_outputs": 1}}
        create_webgpu_session(
            graph.model(graph.op(name, *operands, **settings.get(name, {}))), cpu_fallback=False, enableInt64="1"
        )
