"""PEFT adapters with random weights, compared with the unmerged model that was saved."""

import json
import random

import numpy as np
import pytest

from onnxweld.config.specs import SourceSpec
from onnxweld.errors import OnnxweldError
from onnxweld.runtime.session import Session
from onnxweld.sources.bundle import open_bundle

pytestmark = pytest.mark.real

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
TEXT = SIZES | {"vocab_size": 96, "max_position_embeddings": 64, "pad_token_id": 0, "initializer_range": 0.2}
LLAMA = TEXT | {"num_key_value_heads": 1}
VIT = SIZES | {"image_size": 16, "patch_size": 8}
T5 = {"vocab_size": 96, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 2}
# The base class, its configuration, the trained class, PEFT's task type, and the modules that may be adapted.
ARCHITECTURES = [
    ("LlamaForCausalLM", LLAMA, "LlamaForCausalLM", "CAUSAL_LM", ["q_proj", "embed_tokens", "lm_head"]),
    ("LlamaForCausalLM", LLAMA, "LlamaForSequenceClassification", "SEQ_CLS", ["v_proj", "embed_tokens"]),
    ("BertForMaskedLM", TEXT, "BertForMaskedLM", None, ["value", "word_embeddings"]),
    ("BertForMaskedLM", TEXT, "BertModel", "FEATURE_EXTRACTION", ["value", "word_embeddings"]),
    ("BertForTokenClassification", TEXT, "BertForTokenClassification", "TOKEN_CLS", ["value"]),
    ("ViTModel", VIT, "ViTModel", "FEATURE_EXTRACTION", ["v_proj"]),
    ("ViTModel", VIT, "ViTForImageClassification", None, ["v_proj"]),
    ("T5EncoderModel", T5, "T5EncoderModel", "FEATURE_EXTRACTION", ["v"]),
]


def load_base_model(directory, base_class_name, config, trained_class_name=None, **options):
    """Save a random base checkpoint in `directory`, and load it as the class to train."""
    import torch
    import transformers

    torch.manual_seed(0)
    base_class = getattr(transformers, base_class_name)
    base_class(base_class.config_class(**config)).save_pretrained(directory / "base")
    return getattr(transformers, trained_class_name or base_class_name).from_pretrained(directory / "base", **options)


def save_adapter(directory, model, peft_config):
    """Perturb the trainable weights in place of training, save the adapter, and return the unmerged model."""
    import peft
    import torch

    adapted_model = peft.get_peft_model(model, peft_config).eval()
    for weight in adapted_model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    adapted_model.save_pretrained(directory / "adapter")
    return adapted_model


def save_random_adapter(directory, seed):
    import peft

    rng = random.Random(seed)
    base_class_name, config, class_name, task_type, module_names = ARCHITECTURES[seed % len(ARCHITECTURES)]
    is_classifier = "Classification" in class_name
    options = {"num_labels": rng.choice([1, 2, 3, 120]), "ignore_mismatched_sizes": True} if is_classifier else {}
    config = config | {"tie_word_embeddings": rng.random() < 0.7}
    model = load_base_model(directory, base_class_name, config, class_name, **options)
    if "vocab_size" in config:
        model.resize_token_embeddings(rng.choice([80, 96, 104]), mean_resizing=False)
    targets = [module_names[0], *(name for name in module_names[1:] if rng.random() < 0.5)]
    saved_modules = [name for name in module_names if name not in targets and rng.random() < 0.5]
    head_name = "score" if "Llama" in class_name else "classifier"
    shared_options = {
        "task_type": rng.choice([task_type, None]),
        "modules_to_save": saved_modules + [head_name] * is_classifier,
    }
    peft_config = rng.choice(
        [
            peft.LoraConfig(r=4, target_modules=targets, **shared_options),
            peft.LoraConfig(r=2, target_modules=targets, use_rslora=True, lora_dropout=0.5, **shared_options),
            peft.LoraConfig(r=4, target_modules=targets[:1], use_dora=True, **shared_options),
            peft.IA3Config(target_modules=targets[:1], feedforward_modules=[], **shared_options),
        ]
    )
    return save_adapter(directory, model, peft_config)


def export_adapter(directory, task=None):
    with open_bundle(directory / "adapter", SourceSpec(task=task)) as bundle:
        return next(iter(bundle.components.values())), bundle.assets.config


def assert_matches_model(component, model):
    """Assert that the graph and its stored reference outputs both equal those of `model`."""
    import torch

    run = component.pytorch_runs[1]  # a right-padded batch with an empty cache
    inputs = {name: torch.from_numpy(array) for name, array in run.feed.items() if "past" not in name}
    output_name = next(iter(run.outputs))
    with torch.no_grad():
        expected = model(**inputs)[output_name].numpy()
    with Session(component.model) as session:
        actual = session.run(run.feed)[output_name]
    for array in (actual, run.outputs[output_name]):
        np.testing.assert_allclose(array, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("seed", [*range(2 * len(ARCHITECTURES)), 41])  # 41 trains resized embeddings in full
def test_random_adapter_matches_unmerged_model(tmp_path, seed):
    adapted_model = save_random_adapter(tmp_path, seed)
    component, config = export_adapter(tmp_path)
    assert_matches_model(component, adapted_model)
    assert config.get("vocab_size") == getattr(adapted_model.config, "vocab_size", None)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["lm_head"], "lora_bias": True},
        {"target_modules": ["embed_tokens", "up_proj"], "use_dora": True},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["q_proj"], "trainable_token_indices": [5, 50]},
    ],
    ids=str,
)
def test_adapter_on_tied_embeddings_matches_unmerged_model(tmp_path, monkeypatch, options, is_large):
    import peft
    import torch

    from onnxweld.sources.export import offload

    model = load_base_model(tmp_path, "LlamaForCausalLM", LLAMA | {"tie_word_embeddings": True})
    model.to(torch.bfloat16).save_pretrained(tmp_path / "base")
    model = type(model).from_pretrained(tmp_path / "base", dtype=torch.float32)
    adapted_model = save_adapter(tmp_path, model, peft.LoraConfig(task_type="CAUSAL_LM", r=4, **options))
    monkeypatch.setattr(offload, "fits_in_memory", lambda size: not is_large)
    monkeypatch.setattr(offload, "_MIN_OFFLOADED_ELEMENTS", 1024)
    assert_matches_model(export_adapter(tmp_path)[0], adapted_model)


def save_llama_adapter(directory):
    import peft

    model = load_base_model(directory, "LlamaForCausalLM", LLAMA)
    return save_adapter(directory, model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"]))


def test_incorrect_merge_fails_export_check(tmp_path, monkeypatch):
    import peft

    from onnxweld.sources.export.exporters import EXPORTERS

    save_llama_adapter(tmp_path)
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", lambda *_, **__: None)
    monkeypatch.delitem(EXPORTERS, "torch.export")  # it is slow, and would fail the same check
    with pytest.raises(OnnxweldError, match="logits is off"):
        export_adapter(tmp_path)


def test_features_are_exported_from_below_trained_head(tmp_path):
    adapted_model = save_llama_adapter(tmp_path)
    assert_matches_model(export_adapter(tmp_path, "feature-extraction")[0], adapted_model.get_base_model().model)


@pytest.mark.parametrize(("target_modules", "problem"), [(["v_proj", "k_proj"], "missing"), (["o_proj"], "unexpected")])
def test_mismatched_adapter_keys_are_refused(tmp_path, target_modules, problem):
    save_llama_adapter(tmp_path)
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"target_modules": target_modules}))
    with pytest.raises(OnnxweldError, match=f"{problem} adapter keys.*_proj.lora_A"):
        export_adapter(tmp_path)


def test_wrapped_error_retains_message_and_cause(tmp_path):
    save_llama_adapter(tmp_path)
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"r": 3}))
    with pytest.raises(OnnxweldError, match=r"size mismatch for .*lora_A.*size mismatch for .*lora_B") as raised:
        export_adapter(tmp_path)
    assert isinstance(raised.value.__cause__, RuntimeError)


def test_question_answering_adapter_ignores_token_types_like_peft(tmp_path):
    import peft
    import torch

    model = load_base_model(tmp_path, "BertModel", TEXT, "BertForQuestionAnswering")
    adapted_model = save_adapter(tmp_path, model, peft.LoraConfig(task_type="QUESTION_ANS"))
    component, _ = export_adapter(tmp_path)
    assert "token_type_ids" in component.notes[0]
    assert_matches_model(
        component, lambda **inputs: adapted_model(**inputs, token_type_ids=torch.ones_like(inputs["input_ids"]))
    )


def test_prompt_learning_adapter_is_refused(tmp_path):
    import peft

    model = load_base_model(tmp_path, "LlamaForCausalLM", LLAMA)
    save_adapter(tmp_path, model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(OnnxweldError, match="PROMPT_TUNING adapter cannot be merged"):
        export_adapter(tmp_path)


def test_weight_missing_from_base_and_adapter_is_named(tmp_path):
    import peft

    model = load_base_model(tmp_path, "BertForMaskedLM", TEXT, "BertForSequenceClassification")
    save_adapter(tmp_path, model, peft.LoraConfig(task_type="SEQ_CLS", target_modules=["value"]))
    with pytest.raises(OnnxweldError, match=r"lacks bert\.pooler\.dense\.bias, bert\.pooler\.dense\.weight,"):
        export_adapter(tmp_path)


def test_classifier_takes_added_pad_token_from_tokenizer(tmp_path):
    import peft
    import tokenizers
    import transformers

    config = LLAMA | {"pad_token_id": None}
    model = load_base_model(tmp_path, "LlamaForCausalLM", config, "LlamaForSequenceClassification")
    model.resize_token_embeddings(97)
    model.config.pad_token_id = 96
    adapted_model = save_adapter(tmp_path, model, peft.LoraConfig(task_type="SEQ_CLS", target_modules=["v_proj"]))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({chr(200 + index): index for index in range(96)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(
        tmp_path / "adapter"
    )
    component, exported_config = export_adapter(tmp_path)
    assert exported_config["pad_token_id"] == 96
    assert_matches_model(component, adapted_model)
