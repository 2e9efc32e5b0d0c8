"""Converts a language model's cache between a graph's named tensors and transformers' cache classes."""

import sys
from functools import partial
from types import ModuleType
from typing import Any

import torch
import transformers
from transformers import cache_utils

from onnxweld.errors import OnnxweldError
from onnxweld.graph.tensor_names import PAST_PREFIX, PRESENT_PREFIX

UNSUPPORTED_STATE_MESSAGE = "the model has a kind of state that cannot be exported"
Tensors = dict[str, torch.Tensor]
_KEY_VALUE_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_RECURRENT_LAYER_NAMES = (
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
)  # older releases lack the classes


def is_state(name: str) -> bool:
    """Return whether `name` is a fixed-size recurrent state, rather than keys or values."""
    return name.endswith((".conv", ".recurrent"))


def build_cache(past: list[torch.Tensor]) -> transformers.DynamicCache:
    """Return a cache that holds `past` (key, value, key, ...) unchanged.

    It has no config, so it retains every token and leaves sliding windows to the mask. The tensors are assigned,
    since `update` would trace a Concat with an empty tensor.
    """
    cache = transformers.DynamicCache()
    for index, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
        cache.update(keys[:, :, :0], values[:, :, :0], index)
        cache.layers[index].keys, cache.layers[index].values = keys, values
    return cache


def get_source_modules(model: torch.nn.Module) -> set[ModuleType]:
    return {sys.modules[type(module).__module__] for module in model.modules()}


class CacheLayout:
    """The cache of one model.

    In the graph, a convolution's state is [batch, channels, kernel_size - 1] and a scan's [batch, heads, keys, values].
    """

    def __init__(self, model: transformers.PreTrainedModel, config: transformers.PreTrainedConfig) -> None:
        self._config, layers = config, transformers.DynamicCache(config=config).layers
        if not all(
            type(layer) in _KEY_VALUE_LAYERS or type(layer).__name__ in _RECURRENT_LAYER_NAMES for layer in layers
        ):
            raise OnnxweldError(UNSUPPORTED_STATE_MESSAGE)
        self.has_state = not all(type(layer) in _KEY_VALUE_LAYERS for layer in layers)
        self._is_transposed = any(hasattr(module, "mamba2_scan_forward") for module in get_source_modules(model))

    def build_from_past(self, past: Tensors) -> transformers.DynamicCache:
        if not self.has_state:
            return build_cache(list(past.values()))
        cache = transformers.DynamicCache(config=self._config)
        length = next((tensor.shape[2] for name, tensor in past.items() if not is_state(name)), 0)
        for index, layer in enumerate(cache.layers):
            if type(layer) in _KEY_VALUE_LAYERS:
                layer = cache.layers[index] = cache_utils.DynamicLayer()
            keys, values, conv_state, recurrent_state = (
                past.get(f"{PAST_PREFIX}{index}.{suffix}") for suffix in ("key", "value", "conv", "recurrent")
            )
            if keys is not None and values is not None:
                cache.update(keys[:, :, :0], values[:, :, :0], index)
                layer.keys, layer.values = keys, values
            else:
                layer.get_seq_length = partial(lambda tokens: tokens, length)
            if conv_state is not None:
                self._set_state(layer, conv_state, recurrent_state)
        return cache

    def get_present_tensors(self, cache: transformers.DynamicCache) -> Tensors:
        outputs: Tensors = {}
        for index, layer in enumerate(cache.layers):
            parts = {"key": getattr(layer, "keys", None), "value": getattr(layer, "values", None)}
            if hasattr(layer, "conv_states") and layer.conv_states[0] is not None:
                conv_state, recurrent_state = layer.conv_states[0], layer.recurrent_states[0]
                if not torch.jit.is_tracing():
                    conv_state, recurrent_state = (
                        conv_state[..., 1:].contiguous(),
                        self._convert_state_layout(recurrent_state),
                    )
                parts |= {"conv": conv_state, "recurrent": recurrent_state}
            outputs |= {
                f"{PRESENT_PREFIX}{index}.{part}": tensor for part, tensor in parts.items() if tensor is not None
            }
        return outputs

    def _set_state(self, layer: Any, conv_state: torch.Tensor, recurrent_state: torch.Tensor | None) -> None:
        """Set the states of `layer`. Unlike the traced kernels, PyTorch stores one more input and writes in place."""
        if torch.jit.is_tracing():
            layer.update_recurrent_state = lambda new, *_, **__: layer.recurrent_states.update({0: new})
        else:
            conv_state, recurrent_state = (
                torch.nn.functional.pad(conv_state, (1, 0)),
                self._convert_state_layout(recurrent_state),
            )
        layer.conv_states[0], layer.conv_kernel_size[0], layer.recurrent_states[0] = (
            conv_state,
            conv_state.shape[2],
            recurrent_state,
        )
        layer.is_conv_states_initialized[0] = layer.has_previous_state[0] = True
        layer.is_recurrent_states_initialized[0] = recurrent_state is not None

    def _convert_state_layout(self, state: torch.Tensor | None) -> torch.Tensor | None:
        if state is None:
            return None
        return (state.mT if self._is_transposed else state).clone(memory_format=torch.contiguous_format)
