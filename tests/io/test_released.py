"""Models that release 0.1.0 wrote, in format version 1, load with their metadata. released/make.py generates them."""

from pathlib import Path

import onnx
import pytest
from graphs import (
    assert_equivalent,
    build_decoder,
    build_encoder,
    make_token_feed,
    make_token_feeds,
    run_model,
    select_unpadded_tokens,
)

import onnxweld

RELEASED = Path(__file__).parents[1] / "released"


def test_right_padding_flag_and_guard_survive_reoptimization():
    released_model = onnx.load(RELEASED / "right_padded.onnx")
    result = onnxweld.optimize(released_model)

    assert (result.report.narrowing, result.report.verification.status) == (("--padding right",), "passed")
    assert (result.report.already_fused, result.report.rejections) == (1, ())
    assert onnxweld.compare(build_decoder(1), released_model).equal
    assert_equivalent(released_model, result.model, [make_token_feed(released_model)], select_unpadded_tokens)
    with pytest.raises(Exception, match="padded on the right"):
        run_model(result.model, make_token_feed(released_model, padding="left"))


def test_pooling_and_int8_flags_survive_reoptimization():
    released_model = onnx.load(RELEASED / "pooled_int8.onnx")
    result = onnxweld.optimize(released_model)

    assert (result.report.narrowing, result.report.verification.status) == (
        ("--pool mean", "--precision int8"),
        "passed",
    )
    assert (result.report.runtime, result.report.rejections) == ("1.24", ())
    assert_equivalent(released_model, result.model, make_token_feeds(build_encoder(1)))
