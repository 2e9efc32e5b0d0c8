"""Equally named axes with unequal sizes, and unit axes: wherever the original runs, the result is equal or fails.

It may fail only if the report lists a size assumption, and a refused match must leave no such assumption.
"""

import random
from dataclasses import replace

import numpy as np
import onnx
import pytest
from attention_graphs import CHOICES, Layer
from fuzz.seeds import make_seed_batches
from graphs import assert_close, create_session
from onnx import helper

import onnxweld

QUICK_SEED_COUNT, LONG_SEED_COUNT, SEED_BATCH_SIZE, FEED_COUNT = 20, 1500, 20, 16
NEAR_MISSES = ["axis", "probabilities", "scores", "dropout"]


def add_shape_outputs(model):
    """Add each input's shape as an output, which exposes a clean-up that wrongly assumes two axes to be equal."""
    for value in model.graph.input:
        rank, name = len(value.type.tensor_type.shape.dim), f"{value.name}_shape"
        model.graph.node.append(helper.make_node("Shape", [value.name], [name]))
        model.graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.INT64, [rank]))
    return model


def resize_feed(model, feed, rng):
    """Return `feed` with up to three dynamic axes set to 1 or made longer than the others."""
    axes = [
        (value.name, axis)
        for value in model.graph.input
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
        if not dim.HasField("dim_value")
    ]
    feed = {value.name: feed[value.name] for value in model.graph.input}
    for name, axis in rng.sample(axes, min(len(axes), rng.randint(1, 3))):
        size = rng.choice([1, 1, feed[name].shape[axis] + 2])
        feed[name] = feed[name].take(np.arange(size), axis, mode="wrap")
    return feed


def try_run(session, feed):
    try:
        return session.run(None, feed)
    except Exception:  # the runtime's errors share no other base
        return None


@pytest.mark.parametrize("seeds", make_seed_batches(QUICK_SEED_COUNT, LONG_SEED_COUNT, SEED_BATCH_SIZE), ids=str)
def test_random_layers_match_or_fail_on_unequal_sizes(seeds):
    compared_count = 0
    for seed in seeds:
        rng = random.Random(seed)
        names, miss = (
            rng.choice(["shared", "conflicting", "absent"]),
            rng.choice(NEAR_MISSES + CHOICES["near_miss"][:8]),
        )
        layer = replace(Layer.from_seed(seed), axis_names=names, near_miss=miss)
        print(layer)
        model = add_shape_outputs(layer.build_model())
        result = onnxweld.optimize(model, verify=False)
        assumes_sizes = any("size" in text or "length" in text for text in result.report.assumptions)
        assert not assumes_sizes or result.report.attention or {"rope", "contractions"} & set(result.report.rewrites)
        original, rewritten = create_session(model), create_session(result.model)
        for feed in (resize_feed(model, rng.choice(layer.make_feeds()[:3]), rng) for _ in range(FEED_COUNT)):
            if (expected := try_run(original, feed)) is None:
                continue
            actual, shapes = try_run(rewritten, feed), {name: array.shape for name, array in feed.items()}
            assert actual is not None or assumes_sizes, shapes
            compared_count += actual is not None
            for output, a, b in zip(model.graph.output, expected, actual or (), strict=actual is not None):
                assert_close(a, b, f"{output.name} on {shapes}")
    assert compared_count > SEED_BATCH_SIZE
