"""Writes the tiny exports in this directory: `python tests/exports/make.py [NAME ...]`. Requires onnxweld[export].

They are exported as users export theirs, with torch.onnx.export and its default optimization, not with onnxweld.
"""

import io
import sys
from dataclasses import dataclass
from pathlib import Path

import onnx
import torch
import transformers

BASE_CONFIG = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
TEXT_CONFIG = BASE_CONFIG | {"vocab_size": 96, "max_position_embeddings": 128}
GQA_CONFIG = TEXT_CONFIG | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


@dataclass
class Recipe:
    model_class: type
    config: dict
    inputs: tuple[str, ...]
    attention: str
    dynamo: bool
    dtype: torch.dtype = torch.float32


TOKEN_INPUTS = ("input_ids", "attention_mask")
TYPED_TOKEN_INPUTS = (*TOKEN_INPUTS, "token_type_ids")


def get_cached_input_names(layer_count):
    pasts = (f"past_key_values.{layer}.{part}" for layer in range(layer_count) for part in ("key", "value"))
    return (*TOKEN_INPUTS, "position_ids", *pasts)


CACHED_TOKEN_INPUTS = get_cached_input_names(2)
RECIPES = {
    "bert": Recipe(transformers.BertModel, TEXT_CONFIG, TYPED_TOKEN_INPUTS, "sdpa", dynamo=True),
    "bert_classifier": Recipe(
        transformers.BertForSequenceClassification, TEXT_CONFIG, TYPED_TOKEN_INPUTS, "eager", dynamo=False
    ),
    "gpt2_nopast": Recipe(
        transformers.GPT2LMHeadModel,
        TEXT_CONFIG | {"use_cache": False, "bos_token_id": 0, "eos_token_id": 0},
        TOKEN_INPUTS,
        "eager",
        dynamo=False,
    ),
    "gpt2": Recipe(
        transformers.GPT2LMHeadModel,
        TEXT_CONFIG | {"hidden_size": 16, "num_hidden_layers": 8, "n_inner": 16, "bos_token_id": 0, "eos_token_id": 0},
        get_cached_input_names(8),  # each layer's cache adds size symbols, whose growth two layers do not expose
        "sdpa",
        dynamo=False,
    ),
    "siglip_fp16": Recipe(
        transformers.SiglipVisionModel,
        BASE_CONFIG | {"image_size": 32, "patch_size": 8, "vision_use_head": False},
        ("pixel_values",),
        "eager",
        dynamo=True,
        dtype=torch.float16,
    ),
    "t5_encoder": Recipe(
        transformers.T5EncoderModel,
        {"vocab_size": 96, "d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2},
        TOKEN_INPUTS,
        "eager",
        dynamo=True,
    ),
    "llama": Recipe(transformers.LlamaForCausalLM, GQA_CONFIG, CACHED_TOKEN_INPUTS, "sdpa", dynamo=True),
    "gemma2": Recipe(
        transformers.Gemma2ForCausalLM,
        GQA_CONFIG | {"sliding_window": 8, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 12},
        CACHED_TOKEN_INPUTS,
        "eager",
        dynamo=True,
    ),
    "gptneox": Recipe(
        transformers.GPTNeoXForCausalLM,
        TEXT_CONFIG | {"hidden_size": 64, "rotary_pct": 0.5},
        CACHED_TOKEN_INPUTS,
        "eager",
        dynamo=False,
    ),
}


class PositionalWrapper(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors):
        inputs = dict(zip(self.names, tensors, strict=True))
        past = [inputs.pop(name) for name in self.names if name.startswith("past")]
        if not past:
            return (self.model(**inputs)[0],)
        cache = transformers.DynamicCache()
        for index, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys[:, :, :0], values[:, :, :0], index)
            cache.layers[index].keys, cache.layers[index].values = keys, values
        logits = self.model(**inputs, past_key_values=cache, use_cache=True).logits
        return (logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values)))


def build_random_model(recipe):
    """Randomize every parameter: biases of 0 and norm weights of 1 would hide a rewrite that drops them."""
    torch.manual_seed(0)
    model = recipe.model_class(recipe.model_class.config_class(**recipe.config, attn_implementation=recipe.attention))
    with torch.no_grad():
        for weight in model.parameters():
            noise = 0.2 * torch.randn_like(weight)
            weight.copy_(weight + noise if weight.ndim == 1 else noise)
    return model.to(recipe.dtype)


def make_example_input(name, recipe, config):
    """Return a tensor for the input `name`, and its dynamic axes."""
    past_length = 5 if "position_ids" in recipe.inputs else 0
    token_axes = {0: "batch", 1: "sequence"}
    if name == "pixel_values":
        return torch.randn(3, 3, 32, 32, dtype=recipe.dtype), {0: "batch"}
    if name == "attention_mask":
        return torch.ones(3, past_length + 9, dtype=torch.int64).triu(), {
            0: "batch",
            1: "total",
        } if past_length else token_axes
    if name.startswith("past"):
        head_count = getattr(config, "num_key_value_heads", config.num_attention_heads)
        head_size = getattr(config, "head_dim", config.hidden_size // head_count)
        return torch.randn(3, head_count, past_length, head_size), {0: "batch", 2: "past"}
    return torch.randint(2, (3, 9)), token_axes


def export_recipe(recipe):
    model = build_random_model(recipe)
    tensors, axes = zip(*(make_example_input(name, recipe, model.config) for name in recipe.inputs), strict=True)
    output_name = next(iter(model(tensors[0])))
    presents = [name.replace("past_key_values", "present") for name in recipe.inputs if name.startswith("past")]
    names = {"input_names": list(recipe.inputs), "output_names": [output_name, *presents]}
    module = PositionalWrapper(model, recipe.inputs).eval()
    if recipe.dynamo:
        return torch.onnx.export(module, tensors, **names, dynamic_shapes=(axes,), opset_version=18).model_proto
    buffer = io.BytesIO()
    dynamic_axes = dict(zip(recipe.inputs, axes, strict=True))
    torch.onnx.export(module, tensors, buffer, **names, dynamic_axes=dynamic_axes, opset_version=17, dynamo=False)
    return onnx.load_from_string(buffer.getvalue())


def strip_metadata(model):
    """Remove the stack traces that exporters record, since they contain local paths."""
    graph = model.graph
    for part in (model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    return model


if __name__ == "__main__":
    for recipe_name in sys.argv[1:] or RECIPES:
        onnx.save(strip_metadata(export_recipe(RECIPES[recipe_name])), Path(__file__).with_name(f"{recipe_name}.onnx"))
