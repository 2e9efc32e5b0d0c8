"""For each padding convention, a padded row matches the original model's output for that row without padding."""

import random

import numpy as np
import pytest
from fuzz.seeds import make_seed_batches
from graphs import VOCABULARY_SIZE, assert_close, create_session
from padded_models import CONVENTIONS, PaddedModelSpec

import onnxweld

QUICK_SEED_COUNT, LONG_SEED_COUNT, SEED_BATCH_SIZE = 10, 600, 10
POOLS = {"mean": lambda states: states.mean(axis=0), "cls": lambda states: states[0], "last": lambda states: states[-1]}


def assert_rows_match_unbatched(padded, **options):
    model, rng = padded.build_model(), np.random.default_rng(padded.seed)
    result = onnxweld.optimize(model, **options)
    assert not result.report.rejections
    rows = [rng.integers(2, VOCABULARY_SIZE, size=length) for length in rng.permutation([1, 4, 6, 9])]
    original, actual = (
        create_session(model),
        create_session(result.model, optimize=True).run(None, padded.make_feed(rows)),
    )
    for row_index, row in enumerate(rows):
        unbatched = [
            output.squeeze(int(padded.is_time_major)) for output in original.run(None, padded.make_feed([row]))
        ]
        if "pool" in options:
            assert_close(POOLS[options["pool"]](unbatched[0]), actual[0][row_index])
        elif "last_logits" in options:
            assert_close(unbatched[-1][-1:], actual[-1][row_index])
        else:
            for expected, output in zip(unbatched, actual, strict=True):
                assert_close(
                    np.pad(expected, ((0, 9 - len(row)), (0, 0))), output.take(row_index, int(padded.is_time_major))
                )
    return result.report


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_mean_pooling_verifies_for_each_convention(convention):
    assert assert_rows_match_unbatched(PaddedModelSpec(convention), pool="mean").verification.status == "passed"


@pytest.mark.parametrize("seeds", make_seed_batches(QUICK_SEED_COUNT, LONG_SEED_COUNT, SEED_BATCH_SIZE), ids=str)
def test_random_padded_models_match_unbatched_rows(seeds):
    for seed in seeds:
        padded = PaddedModelSpec.from_seed(seed)
        choices = [{"pool": pool} for pool in POOLS] + [{"skip_padding": True}] * 2
        options = random.Random(seed).choice(choices + [{"last_logits": True}] * 3 * padded.has_logits)
        print(padded, options)
        try:
            report = assert_rows_match_unbatched(padded, verify=seed % 5 == 0, **options)
        except onnxweld.OnnxweldError as refusal:
            assert "--skip-padding can skip nothing" in str(refusal)
            is_bias = padded.convention in ("float ones", "additive", "additive, 4-D")
            assert is_bias or (padded.is_time_major and padded.has_logits)  # that head has its tokens first
        else:
            assert "skip_padding" not in options or "skip-padding" in report.rewrites
