"""Gives a PyTorch model the interface of a graph: named input tensors and named output tensors."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import transformers

from onnxweld.errors import OnnxweldError
from onnxweld.graph.tensor_names import PAST_PREFIX
from onnxweld.sources.export.cache import CacheLayout, Tensors, is_state
from onnxweld.sources.export.loading import LoadedModel
from onnxweld.sources.export.recurrent import patch_recurrent_functions
from onnxweld.sources.export.result import Arrays
from onnxweld.sources.export.tasks import ExportTask

_MAIN_INPUTS = {
    "text": ["input_ids"],
    "cached text": ["input_ids"],
    "text and images": ["pixel_values"],
    "images": ["pixel_values"],
    "audio": ["input_values", "input_features"],
}


class Part(ABC):
    """The part of a PyTorch model that is exported as one graph."""

    loaded: LoadedModel

    @property
    def model(self) -> transformers.PreTrainedModel:
        return self.loaded.active_model

    @abstractmethod
    def call_model(self, inputs: Tensors) -> Tensors: ...

    def run(self, feed: Arrays) -> Arrays:
        with torch.no_grad():
            outputs = self.call_model({name: torch.from_numpy(array) for name, array in feed.items()})
        return {name: tensor.numpy() for name, tensor in outputs.items()}

    @contextmanager
    def enable_tracing(self) -> Iterator[None]:
        """Select the traced model, and its batched experts: a trace of the faster loop omits unrouted experts."""
        self.loaded.traced.set_experts_implementation("batched_mm")
        try:
            with self.loaded.weights.keep_placeholders():
                yield
        finally:
            self.loaded.traced.set_experts_implementation("eager")

    def build_positional_module(self, input_names: list[str]) -> torch.nn.Module:
        """Return a module with positional inputs and a tuple of outputs, as the exporters require."""
        call_model = self.call_model

        class PositionalModule(torch.nn.Module):  # type: ignore[misc]
            def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
                return tuple(call_model(dict(zip(input_names, tensors, strict=True))).values())

        module = PositionalModule()
        module.model = self.loaded.traced
        return module.eval()


class Checkpoint(Part):
    """A PyTorch model configured for one task. If the task has a decoder, this part is the encoder."""

    def __init__(self, loaded: LoadedModel, task: ExportTask) -> None:
        self.task, self.output_names, self.loaded = task, task.output_names, loaded
        module = self._get_entry_module()
        if task.auto_class_name == "AutoModel" and (task.input_kind == "images" or self._forward is not module):
            self.output_names += ("pooler_output",)
        self.config = module.config.get_text_config() if "text" in task.input_kind else module.config
        self.vision_config = getattr(module.config, "vision_config", module.config)
        if not any(map(self.has_input, _MAIN_INPUTS[task.input_kind])):
            raise OnnxweldError(f"{type(self.model).__name__} does not take the inputs of {task.name}")
        self.cache = CacheLayout(self.model, self.config) if task.input_kind == "cached text" else None

    def _get_entry_module(self) -> Any:
        """Return the encoder if the task or the model has a decoder that is not run, and otherwise the model."""
        model, task = self.model, self.task
        if task.has_decoder or (
            task.auto_class_name == "AutoModel" and "decoder_input_ids" in _get_parameter_names(model)
        ):
            return model.get_encoder()
        return model

    @property
    def _forward(self) -> Any:
        module = self._get_entry_module()
        if self.task.auto_class_name != "AutoModel":
            return module
        # A model with a text encoder and an image encoder has a method for each.
        return getattr(
            module, "get_image_features" if self.task.input_kind == "images" else "get_text_features", module
        )

    def has_input(self, name: str) -> bool:
        return name in _get_parameter_names(self._forward) and name not in self.loaded.ignored_inputs

    def call_model(self, inputs: Tensors) -> Tensors:
        token_inputs = {name: tensor for name, tensor in inputs.items() if not name.startswith(PAST_PREFIX)}
        if self.cache is None:
            result = self._forward(**token_inputs, **({"use_cache": False} if self.has_input("use_cache") else {}))
            return {name: result[name] for name in self.output_names if name in result}
        cache = self.cache.build_from_past(
            {name: tensor for name, tensor in inputs.items() if name not in token_inputs}
        )
        keyword = "cache" if self.has_input("cache") else "past_key_values"  # renamed within transformers 5
        with ExitStack() as stack:
            if self.cache.has_state and torch.jit.is_tracing():
                stack.enter_context(
                    patch_recurrent_functions(
                        self.model, token_inputs["attention_mask"][:, -token_inputs["input_ids"].shape[1] :]
                    )
                )
            logits = self._forward(**token_inputs, **{keyword: cache}, use_cache=True).logits
        return {"logits": logits} | self.cache.get_present_tensors(cache)

    def run(self, feed: Arrays) -> Arrays:
        """Run `feed`. PyTorch lets padding change a recurrent state, so recompute padded rows without it."""
        outputs = super().run(feed)
        if self.cache and self.cache.has_state:
            token_mask = feed["attention_mask"][:, -feed["input_ids"].shape[1] :] != 0
            for row in np.flatnonzero(~token_mask.all(axis=1)):
                unpadded_feed = {
                    name: array[row : row + 1] if array.ndim > 2 else array[row, token_mask[row]][None]
                    for name, array in feed.items()
                }
                for name, state in super().run(unpadded_feed).items():
                    if is_state(name):
                        outputs[name][row] = state[0]
        return outputs


def _get_parameter_names(function: Callable[..., Any]) -> Collection[str]:
    return inspect.signature(getattr(function, "forward", function)).parameters
