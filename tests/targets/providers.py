"""Sessions on the WebGPU provider, and the models that the tests of every target use."""

from functools import cache, partial

import graphs
import numpy as np
import onnxruntime as ort
import pytest
from graphs import HEADS, WIDTH, Graph


def build_windowed_decoder():
    return graphs.build_decoder(layers=1, window=4)


def build_causal_encoder(softcap=False):
    """Build attention with grouped heads and a causal mask, and no cache."""
    graph = Graph()
    ids, mask = (graph.input(name, ["batch", "sequence"], np.int64) for name in ("input_ids", "attention_mask"))
    hidden = graph.Gather(graph.weight(graphs.VOCABULARY_SIZE, WIDTH), ids)
    query = graphs.add_head_projection(graph, hidden, HEADS, 8)
    key, value = (graphs.repeat_heads(graphs.add_head_projection(graph, hidden, 2, 8), 2, 2, 8) for _ in range(2))
    scores = query @ key.transpose(0, 1, 3, 2) * 0.3
    scores = graph.Tanh(scores / 2.0) * 2.0 if softcap else scores
    context = graph.Softmax(scores + graphs.add_causal_bias(graph, mask, ids.size(1)), axis=-1) @ value
    return graph.model(hidden=context.transpose(0, 2, 1, 3).reshape(0, 0, -1))


MODELS = {
    "encoder": partial(graphs.build_encoder, layers=1),
    "decoder": partial(graphs.build_decoder, layers=1, kv_heads=HEADS),
    "grouped": partial(graphs.build_decoder, layers=1),
    "windowed": build_windowed_decoder,
    "causal": build_causal_encoder,
    "softcap": partial(build_causal_encoder, softcap=True),
}


@cache
def _get_webgpu_devices():
    plugin = pytest.importorskip("onnxruntime_ep_webgpu", reason="needs `pip install onnxruntime-ep-webgpu`")
    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()][:1]


def create_webgpu_session(model, *, cpu_fallback=True, **provider_options):
    if not _get_webgpu_devices():
        pytest.skip("WebGPU finds no adapter; .ci/targets shows how to install a software one")
    options = ort.SessionOptions()
    options.add_provider_for_devices(_get_webgpu_devices(), provider_options)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "0" if cpu_fallback else "1")
    return ort.InferenceSession(model.SerializeToString(), options, enable_fallback=0)


def assert_outputs_match(original, run_candidate, feeds):
    """Assert that `run_candidate`, which returns the outputs for a feed in order, agrees with `original`."""
    for feed in feeds:
        for output, expected, actual in zip(
            original.graph.output, graphs.run_model(original, feed), run_candidate(feed), strict=True
        ):
            graphs.assert_close(expected, actual, output.name, graphs.select_unpadded_tokens(output.name, feed))
