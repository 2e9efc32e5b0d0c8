"""Exports tiny checkpoints with random weights. Needs onnxweld[export]."""

import json

import numpy as np
import onnx_ir as ir
import pytest

import onnxweld
from onnxweld.assets.model_assets import ModelAssets
from onnxweld.config.specs import SourceSpec
from onnxweld.errors import OnnxweldError
from onnxweld.io.load import load_model
from onnxweld.pipeline.progress_tracker import ProgressTracker
from onnxweld.progress import track_progress
from onnxweld.runtime.session import Session
from onnxweld.sources.bundle import open_bundle
from onnxweld.tasks.encoder_decoder import find_encoder_decoder

pytestmark = pytest.mark.real

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
TEXT = SIZES | {"vocab_size": 96, "max_position_embeddings": 128, "pad_token_id": 0, "eos_token_id": 1}
DECODER = TEXT | {"num_key_value_heads": 1}
IMAGE = SIZES | {"image_size": 32, "patch_size": 8}
_LAYER_SIZES = {
    f"{side}_{size}": n
    for side in ("encoder", "decoder")
    for size, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 48))
}
SEQ2SEQ = _LAYER_SIZES | {"d_model": 32, "vocab_size": 96, "max_position_embeddings": 128}
_BACKBONE = {"model_type": "resnet", "hidden_sizes": [16] * 4, "depths": [1] * 4, "out_features": ["stage4"]}
DETECTOR = _LAYER_SIZES | {"d_model": 32, "num_queries": 5, "backbone_config": _BACKBONE}


def export_component(directory, task=None):
    """Return the exported component, and the name of the exporter that produced it."""
    stages = []
    with (
        track_progress(ProgressTracker(lambda stage, *_: stages.append(stage))),
        open_bundle(directory, SourceSpec(task=task)) as bundle,
    ):
        [component] = bundle.components.values()
    return component, stages[-2].removeprefix("Exporting with ")


def get_shapes(values):
    return {value.name: [getattr(size, "value", size) for size in value.shape] for value in values}


@pytest.mark.parametrize(
    ("class_name", "config", "task", "outputs"),
    [
        ("BertModel", TEXT, None, {"last_hidden_state": ["batch", "sequence", 32]}),
        ("BertForMaskedLM", TEXT, "feature-extraction", {"last_hidden_state": ["batch", "sequence", 32]}),
        ("RobertaForSequenceClassification", TEXT, None, {"logits": ["batch", 2]}),
        ("ViTModel", IMAGE, None, {"last_hidden_state": ["batch", 17, 32], "pooler_output": ["batch", 32]}),
        ("ViTForImageClassification", IMAGE, "image-feature-extraction", {"last_hidden_state": ["batch", 17, 32]}),
        (
            "CLIPModel",
            {"text_config": TEXT, "vision_config": IMAGE, "projection_dim": 24},
            "image-feature-extraction",
            {"last_hidden_state": ["batch", 17, 32], "pooler_output": ["batch", 24]},
        ),
        (
            "CLIPModel",
            {"text_config": TEXT, "vision_config": IMAGE, "projection_dim": 24},
            None,
            {
                "logits_per_image": ["images", "batch"],
                "logits_per_text": ["batch", "images"],
                "text_embeds": ["batch", 24],
                "image_embeds": ["images", 24],
            },
        ),
        ("DetrForObjectDetection", DETECTOR, None, {"logits": ["batch", 5, 3], "pred_boxes": ["batch", 5, 4]}),
        ("BartForSequenceClassification", SEQ2SEQ, None, {"logits": ["batch", 3]}),
        (
            "T5EncoderModel",
            {"vocab_size": 96, "d_model": 32, "num_layers": 1},
            None,
            {"last_hidden_state": ["batch", "sequence", 32]},
        ),
    ],
)
def test_encoder_export_matches_pytorch(save, tmp_path, class_name, config, task, outputs):
    save(class_name, config)
    component, exporter = export_component(tmp_path, task)
    assert exporter == "TorchScript"
    assert get_shapes(component.model.graph.outputs) == outputs
    feed, expected = component.pytorch_runs[0]
    with Session(component.model) as session:
        actual = session.run(feed)
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-4)


@pytest.mark.parametrize(
    ("class_name", "config", "exporter"),
    [
        ("MistralForCausalLM", DECODER | {"sliding_window": 6, "tie_word_embeddings": True}, "TorchScript"),
        ("CohereForCausalLM", DECODER, "torch.export"),  # TorchScript cannot translate its rotary embedding
    ],
)
def test_decoder_export_matches_pytorch(save, tmp_path, capfd, class_name, config, exporter):
    import torch

    model = save(class_name, config)
    capfd.readouterr()
    component, used_exporter = export_component(tmp_path)
    assert used_exporter == exporter
    assert capfd.readouterr() == ("", "")

    graph = component.model.graph
    cache = [f"{layer}.{part}" for layer in (0, 1) for part in ("key", "value")]
    assert get_shapes(graph.inputs) == {
        "input_ids": ["batch", "sequence"],
        "attention_mask": ["batch", "total"],
        "position_ids": ["batch", "sequence"],
        **{f"past_key_values.{name}": ["batch", 1, "past", 16] for name in cache},
    }
    assert get_shapes(graph.outputs) == {
        "logits": ["batch", "sequence", 96],
        **{f"present.{name}": ["batch", 1, "total", 16] for name in cache},
    }
    assert sum(value.const_value.size == 96 * 32 for value in graph.initializers.values()) == 1
    assert b".py" not in ir.to_proto(component.model).SerializeToString()

    ids = np.arange(2, 22)[None]
    past = {f"past_key_values.{name}": np.zeros((1, 1, 0, 16), np.float32) for name in cache}
    with Session(component.model) as session:
        for start, end in ((0, 19), (19, 20)):
            step = {"input_ids": ids[:, start:end], "position_ids": np.arange(start, end)[None]}
            outputs = session.run(step | past | {"attention_mask": np.ones((1, end), np.int64)})
            past = {f"past_key_values.{name}": outputs[f"present.{name}"] for name in cache}
    np.testing.assert_allclose(outputs["logits"], model(torch.from_numpy(ids)).logits[:, -1:].detach(), atol=1e-4)


def test_speech_model_has_dynamic_length(save, tmp_path):
    import transformers

    convolutions = {"conv_dim": [16] * 3, "conv_stride": [5, 8, 8], "conv_kernel": [10, 8, 8]}
    save("Wav2Vec2ForCTC", SIZES | convolutions | {"vocab_size": 12})
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True).save_pretrained(tmp_path)
    component, _ = export_component(tmp_path)
    axes = ["batch", "frames"]
    assert get_shapes(component.model.graph.inputs) == {"input_values": axes, "attention_mask": axes}
    assert len({run.outputs["logits"].shape[1] for run in component.pytorch_runs}) > 1


@pytest.mark.parametrize("class_name", ["BartForConditionalGeneration", "VisionEncoderDecoderModel"])
def test_encoder_decoder_logits_match_pytorch(tmp_path, class_name):
    import torch
    import transformers

    torch.manual_seed(0)
    if class_name.startswith("Bart"):
        config, feed = transformers.BartConfig(**SEQ2SEQ, init_std=0.3), {"input_ids": np.arange(3, 12)[None]}
        feed["attention_mask"] = np.ones_like(feed["input_ids"])
    else:  # the widths differ, so a projection connects encoder and decoder
        decoder = transformers.TrOCRConfig(**SEQ2SEQ | {"d_model": 16}, init_std=0.3)
        config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
            transformers.ViTConfig(**IMAGE), decoder
        )
        feed = {"pixel_values": np.random.default_rng(0).standard_normal((1, 3, 32, 32), np.float32)}
        (tmp_path / "preprocessor_config.json").write_text('{"size": 32}')
    model = getattr(transformers, class_name)(config).eval()
    model.save_pretrained(tmp_path)
    reports = onnxweld.optimize_files(tmp_path, tmp_path / "out")
    assert [path.name for path in reports] == ["encoder_model.onnx", "decoder_model_merged.onnx"]
    assert all(report.attention and not report.refusals and not report.rejections for report in reports.values())

    task = find_encoder_decoder({str(path): load_model(path) for path in reports}, ModelAssets(tmp_path / "out"))
    decoder_graph = list(task.models.values())[-1].graph
    later_steps = next(node for node in decoder_graph if node.op_type == "If").attributes["then_branch"].value
    assert not any(node.op_type == "Transpose" and len(node.attributes["perm"].value) == 4 for node in later_steps)
    with task.open() as runner:
        steps = runner.run_decoder(feed, ["logits"])
    logits = np.hstack([step.outputs["logits"] for step in steps])
    decoder_input_ids = np.hstack([step.feed["input_ids"] for step in steps])
    tensors = {name: torch.from_numpy(x) for name, x in (feed | {"decoder_input_ids": decoder_input_ids}).items()}
    np.testing.assert_allclose(logits, model(**tensors).logits.detach(), atol=1e-4)


def test_reference_run_exceeds_sliding_window(save, tmp_path):
    save("MistralForCausalLM", DECODER | {"sliding_window": 64})
    component, _ = export_component(tmp_path)
    assert max(run.feed["attention_mask"].shape[1] for run in component.pytorch_runs) > 64


@pytest.mark.parametrize(
    ("class_name", "config", "task", "message"),
    [
        ("BertModel", TEXT, "text-classification", "lacks classifier.bias, classifier.weight"),
        ("ViTModel", IMAGE, "feature-extraction", "does not take the inputs of feature-extraction"),
        ("MambaForCausalLM", TEXT, None, "agrees with PyTorch|kind of state"),
        ("BertLMHeadModel", TEXT, None, "kind of state"),  # not causal, so a cache changes its logits
        # Its attention is dense on short texts and sparse on long ones: a trace records only one of them.
        (
            "BigBirdModel",
            TEXT | {"block_size": 4, "num_random_blocks": 2},
            None,
            "TorchScript: last_hidden_state is off",
        ),
    ],
)
def test_unexportable_checkpoint_is_refused(save, tmp_path, class_name, config, task, message):
    save(class_name, config)
    with pytest.raises(OnnxweldError, match=message) as raised:
        export_component(tmp_path, task)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("class_name", "config", "task", "expected_notes"),
    [
        ("BertModel", TEXT, None, []),
        ("BertForMaskedLM", TEXT, "feature-extraction", ["lacks pooler.dense.bias, pooler.dense.weight"]),
        ("CLIPModel", {"text_config": TEXT, "vision_config": IMAGE}, "feature-extraction", ["also takes images"]),
        ("CLIPModel", {"text_config": TEXT, "vision_config": IMAGE}, "image-feature-extraction", ["also takes text"]),
        (
            "Gemma3ForConditionalGeneration",
            {"text_config": DECODER | {"head_dim": 16}, "vision_config": IMAGE, "mm_tokens_per_image": 4},
            "text-generation",
            ["also takes images (vision_config in config.json); that part was dropped"],
        ),
    ],
)
def test_notes_name_omitted_parts(save, tmp_path, class_name, config, task, expected_notes):
    save(class_name, config)
    component, _ = export_component(tmp_path, task)
    assert len(component.notes) == len(expected_notes)
    assert all(expected in note for expected, note in zip(expected_notes, component.notes, strict=True))


@pytest.mark.parametrize("narrow_weight_suffix", ["none", "_proj.weight"], ids=["fp32", "mixed"])
def test_large_checkpoint_loads_in_file_types(save, tmp_path, monkeypatch, narrow_weight_suffix):
    import safetensors.torch
    import torch

    from onnxweld.sources.export import offload

    model = save("LlamaForCausalLM", DECODER)
    for name, weight in model.named_parameters():
        weight.data += 0.1 * torch.randn_like(weight)
        weight.data = weight.data.bfloat16() if name.endswith(narrow_weight_suffix) else weight.data
    shard_name = "model.safetensors-00001-of-00001.safetensors"
    safetensors.torch.save_file(model.state_dict(), tmp_path / shard_name)
    index = {"metadata": {}, "weight_map": dict.fromkeys(model.state_dict(), shard_name)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "model.safetensors").unlink()
    model.config.dtype = torch.bfloat16
    model.config.save_pretrained(tmp_path)
    monkeypatch.setattr(offload, "fits_in_memory", lambda size: False)
    monkeypatch.setattr(offload, "_MIN_OFFLOADED_ELEMENTS", 1024)

    component, _ = export_component(tmp_path)

    feed = component.pytorch_runs[1].feed
    with Session(component.model) as session:
        actual = session.run(feed)["logits"][:1]
    expected = model.float()(torch.from_numpy(feed["input_ids"][:1])).logits.detach()
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_truncated_weights_file_is_refused(save, tmp_path):
    save("BertModel", TEXT)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(OnnxweldError, match="does not load"):
        export_component(tmp_path)


def test_remote_code_requires_flag(tmp_path):
    marker_path = tmp_path / "ran"
    (tmp_path / "own.py").write_text(f"open({str(marker_path)!r}, 'w')")
    config = {"architectures": ["OwnModel"], "model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(OnnxweldError, match="--trust-remote-code"):
        export_component(tmp_path)
    assert not marker_path.exists()


def test_vocabulary_file_is_converted_to_tokenizer(save, tmp_path, tmp_path_factory):
    from tokenizers import Tokenizer

    save("BertForSequenceClassification", TEXT)
    (tmp_path / "vocab.txt").write_text(
        "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "##ly"])
    )
    work_directory = tmp_path_factory.mktemp("work")
    (work_directory / "texts.txt").write_text("Good\nbadly good\n")
    onnxweld.optimize_files(tmp_path, work_directory / "out", samples=work_directory / "texts.txt")
    assert Tokenizer.from_file(str(work_directory / "out/tokenizer.json")).encode("Badly").ids == [2, 6, 7, 3]
    comparison = onnxweld.compare(tmp_path, work_directory / "out", samples=work_directory / "texts.txt")
    assert comparison.passed and comparison.results is not None
