"""On WebGPU, the default output for the CPU either equals the original or fails with an error that names an input.

$ONNXWELD_ZOO is an optional search path of directories with more exports, each a model.onnx with .npz feeds beside it.
"""

import os
import re
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from attention_graphs import Layer
from graphs import EXPORTS, assert_close, make_token_feeds, run_model
from targets.providers import MODELS, create_webgpu_session

import onnxweld

pytestmark = pytest.mark.real
ZOO_DIRECTORIES = filter(None, os.environ.get("ONNXWELD_ZOO", "").split(os.pathsep))
ZOO_PATHS = [path for directory in ZOO_DIRECTORIES for path in sorted(Path(directory).glob("*/model.onnx"))]
MIN_FLASH_TOKENS = 32  # from this length on, the provider's flash kernel is wrong on lavapipe
UNSUPPORTED_INPUT = re.compile(r"(query_seqlens|key_padding_mask)\b.* not (?:supported|implemented)")
EQUAL = "equal"


def get_unpadded_index(name, array, feed):
    mask = feed.get("attention_mask")
    if mask is None or "decoder_input_ids" in feed or array.ndim < 3:
        return None
    if name.startswith("present"):
        rows, tokens = np.nonzero(mask)
        return rows, slice(None), tokens
    return mask[:, -array.shape[1] :] != 0 if array.ndim == 3 else None


def count_outcomes(model, feeds, **options):
    """Run `feeds` on WebGPU, and count the runs by outcome: `EQUAL`, or the name of an unsupported kernel input.

    A wrong result or any other error fails the test.
    """
    session = create_webgpu_session(onnxweld.optimize(model, verify=False, **options).model)
    outcomes = Counter()
    for feed in feeds:
        try:
            outputs = session.run(None, feed)
        except Exception as error:  # the runtime's errors have no narrower base class
            if not (match := UNSUPPORTED_INPUT.search(str(error))):
                raise
            outcomes[match[1]] += 1
            continue
        for output, expected, actual in zip(model.graph.output, run_model(model, feed), outputs, strict=True):
            assert_close(expected, actual, output.name, get_unpadded_index(output.name, expected, feed))
        outcomes[EQUAL] += 1
    return outcomes


def assert_portable(model, feeds, batch_outcome):
    """Assert that every feed has `batch_outcome`, and that the model for batch size 1 runs every first row."""
    assert count_outcomes(model, feeds) == {batch_outcome: len(feeds)}
    batch_axis = model.graph.input[0].type.tensor_type.shape.dim[0].dim_param
    row_feeds = [{name: array[:1] for name, array in feed.items()} for feed in feeds]
    assert count_outcomes(model, row_feeds, dims={batch_axis: 1}) == {EQUAL: len(feeds)}


@pytest.mark.parametrize("name", MODELS)
def test_synthetic_model_is_portable(name):
    model = MODELS[name]()
    has_cache = any(value.name.startswith("past") for value in model.graph.input)
    assert_portable(model, make_token_feeds(model), "query_seqlens" if has_cache else EQUAL)


@pytest.mark.parametrize(
    ("name", "batch_outcome"),
    [
        ("llama", "query_seqlens"),
        ("gpt2", "query_seqlens"),
        ("gptneox", "query_seqlens"),
        ("gemma2", EQUAL),
        ("gpt2_nopast", EQUAL),
        ("t5_encoder", EQUAL),
    ],
)
def test_export_is_portable_with_arbitrary_positions(name, batch_outcome):
    model = onnx.load(EXPORTS / f"{name}.onnx")
    feeds = make_token_feeds(model)
    for feed in feeds:
        if "position_ids" in feed:
            feed["position_ids"] = np.random.default_rng(0).integers(100, size=feed["position_ids"].shape)
    assert_portable(model, feeds, batch_outcome)


@pytest.mark.parametrize("rotary", ["halves", "interleaved"])
def test_rope_fused_into_gqa_is_portable(rotary):
    layer = Layer(key_source="cache", band="causal", padding="where", head_size=16, rotary=rotary, positions="range")
    model = layer.build_model()
    feeds = [{value.name: feed[value.name] for value in model.graph.input} for feed in layer.make_feeds()]
    assert_portable(model, feeds, "query_seqlens")


@pytest.mark.parametrize("path", ZOO_PATHS, ids=lambda path: f"{path.parts[-3]}/{path.parts[-2]}")
def test_zoo_model_has_one_outcome_for_all_feeds(path):
    feeds = [dict(np.load(feed_path)) for feed_path in sorted(path.parent.glob("*.npz"))]
    short_feeds = [
        feed for feed in feeds if all(feed[name].shape[1] < MIN_FLASH_TOKENS for name in feed if name.endswith("ids"))
    ]
    assert len(count_outcomes(onnx.load(path), short_feeds)) == 1
