import numpy as np
import onnx
import pytest
from encoder_decoders import build_decoder, save_encoder_decoder
from graphs import VOCABULARY_SIZE, WIDTH, build_encoder, count_ops, run_model
from scipy.special import log_softmax

import onnxweld
from onnxweld.assets.model_assets import ModelAssets
from onnxweld.io.load import load_model
from onnxweld.tasks.encoder_decoder import find_encoder_decoder
from onnxweld.tasks.greedy import GenerationConfig

IDS = np.array([[4, 9, 17, 3, 8], [5, 6, 0, 0, 0]])
SOURCE = {"input_ids": IDS, "attention_mask": (IDS > 0).astype(np.int64)}


def decode_source(directory):
    """Return the logits of each step on `SOURCE`, and the tokens that the decoder was fed."""
    models = {str(path): load_model(path) for path in directory.glob("*.onnx")}
    with find_encoder_decoder(models, ModelAssets(directory)).open() as runner:
        steps = runner.run_decoder(SOURCE, ["logits"])
    return np.hstack([x.outputs["logits"][:, -1:] for x in steps]), np.hstack(
        [x.feed["input_ids"][:, -1:] for x in steps]
    )


def run_without_cache(tokens):
    [states] = run_model(build_encoder(layers=1), SOURCE)
    feed = {"input_ids": tokens, "encoder_hidden_states": states, "encoder_attention_mask": SOURCE["attention_mask"]}
    return run_model(build_decoder("first"), feed)[0]


@pytest.mark.parametrize("forms", [["merged"], ["first", "later"], ["first"]])
def test_each_decoder_layout_decodes_greedily_from_prompt(tmp_path, forms):
    logits, tokens = decode_source(save_encoder_decoder(tmp_path / "in", forms))
    assert tokens.shape == (2, 8) and (tokens[:, :2] == [2, 7]).all()
    np.testing.assert_array_equal(tokens[:, 2:], logits.argmax(-1)[:, 1:-1])
    np.testing.assert_allclose(logits, run_without_cache(tokens), atol=1e-4)


def test_generation_config_forces_no_timestamps_token():
    settings = {"decoder_start_token_id": 5, "forced_decoder_ids": [[1, None], [2, 8]], "no_timestamps_token_id": 9}
    assert GenerationConfig.from_settings(settings | {"eos_token_id": 3}) == GenerationConfig(
        5, {2: 8, 3: 9}, (3,), None
    )


@pytest.mark.slow
def test_encoder_decoder_is_verified_compared_and_timed_end_to_end(tmp_path):
    source, output_directory = save_encoder_decoder(tmp_path / "in", ["merged", "first", "later"]), tmp_path / "out"
    reports = {path.stem: report for path, report in onnxweld.optimize_files(source, output_directory).items()}
    end_to_end_parts = {
        name for name, report in reports.items() if report.end_to_end and report.end_to_end.error < 1e-5
    }
    assert end_to_end_parts == {"decoder_model_merged", "decoder_with_past_model"}
    assert "Transpose" not in count_ops(onnx.load(output_directory / "decoder_with_past_model.onnx"))
    weights = [
        x.dims for x in onnx.load(output_directory / "decoder_model_merged.onnx").graph.initializer if len(x.dims) == 2
    ]
    assert sum(map(np.prod, weights)) <= 8 * WIDTH**2 + 2 * WIDTH * VOCABULARY_SIZE + 10  # each is stored once
    assert onnxweld.compare(source, output_directory, samples=source / "texts.txt").samples == 12
    assert onnxweld.compare(source, output_directory).equal
    measurements = onnxweld.benchmark(source, output_directory, shapes=["1x5"], seconds=0.05, profile=True)
    assert len(measurements) == 2 and all(x.median_ms > 0 and "MatMul" in x.operators for x in measurements)

    onnx.save(build_encoder(layers=1, seed=5), output_directory / "encoder_model.onnx")
    assert not onnxweld.compare(source, output_directory).equal
    with pytest.raises(onnxweld.OnnxweldError, match="with a single model"):
        onnxweld.compare(source, output_directory / "encoder_model.onnx")


@pytest.mark.parametrize("forms", [["merged"], ["first", "later"]])
@pytest.mark.slow
def test_error_budget_holds_end_to_end(tmp_path, forms):
    source, output_directory, budget = save_encoder_decoder(tmp_path / "in", forms), tmp_path / "out", 0.0005
    reports = onnxweld.optimize_files(
        source, output_directory, precision="int8", max_error=budget, samples=source / "texts.txt"
    )
    assert all(x.quantization.calibrated and x.quantization.metric == "KL" for x in reports.values())
    assert "MatMulNBits" in count_ops(onnx.load(list(reports)[-1]))
    logits, tokens = decode_source(output_directory)
    expected_log_probs, actual_log_probs = log_softmax(run_without_cache(tokens), -1), log_softmax(logits, -1)
    assert 0 < (np.exp(expected_log_probs) * (expected_log_probs - actual_log_probs)).sum(-1).mean() < budget


def test_options_apply_only_to_relevant_components(tmp_path):
    source = save_encoder_decoder(tmp_path / "in")
    first, second = onnxweld.optimize_files(source, tmp_path / "out", last_logits=True, dims={"sequence": 5}).values()
    assert (first.narrowing, second.narrowing) == (("--dim sequence=5",), ("--last-logits",))
    for options, message in [({"pool": "mean"}, "without its input"), ({"outputs": ["logits"]}, "several parts")]:
        with pytest.raises(onnxweld.OnnxweldError, match=message):
            onnxweld.optimize_files(source, tmp_path / "out", **options)
