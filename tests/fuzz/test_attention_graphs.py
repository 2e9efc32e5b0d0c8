"""Random attention idioms, with execution as the oracle. `pytest -m long` runs more seeds."""

import pytest
from attention_graphs import Layer, optimize_and_compare_layer
from fuzz.seeds import make_seed_batches

QUICK_SEED_COUNT, LONG_SEED_COUNT, SEED_BATCH_SIZE = 60, 3000, 20


@pytest.mark.parametrize("seeds", make_seed_batches(QUICK_SEED_COUNT, LONG_SEED_COUNT, SEED_BATCH_SIZE), ids=str)
def test_random_layers_stay_equal_and_fuse(seeds):
    for layer in map(Layer.from_seed, seeds):
        print(layer)
        checked = optimize_and_compare_layer(layer)
        assert len(checked.report.refusals) == checked.ops["Softmax"] == 1 - len(checked.report.attention)
        assert not (layer.must_fuse and checked.report.refusals)
        # A zero scale may be left outside the fused attention, as part of the queries.
        assert layer.near_miss in ("none", "zero scale") or checked.report.refusals
