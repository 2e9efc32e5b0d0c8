"""The decoder of an encoder-decoder, with the inputs and outputs that Optimum gives it."""

import numpy as np
import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput

from onnxweld.assets.model_assets import get_context_length
from onnxweld.graph.tensor_names import PAST_PREFIX, PRESENT_PREFIX, rename_present_to_past
from onnxweld.sources.export.cache import Tensors, build_cache
from onnxweld.sources.export.checkpoint import Checkpoint, Part
from onnxweld.sources.export.result import Arrays, ReferenceRun

_LONG_PAST_LENGTH = 200  # tokens; relative position buckets widen with distance


class Decoder(Part):
    """One decoder step. It reads the cross-attention cache from its past inputs, or else computes and returns it."""

    def __init__(self, checkpoint: Checkpoint, encoder_width: int) -> None:
        self.loaded, self._encoder_width = checkpoint.loaded, encoder_width

    def call_model(self, inputs: Tensors) -> Tensors:
        self_past, cross_past = (
            [tensor for name, tensor in inputs.items() if name.startswith(PAST_PREFIX) and side in name]
            for side in (".decoder.", ".encoder.")
        )
        if cross_past:  # the model then reads only the shape of the encoder states
            states = cross_past[0].new_zeros(cross_past[0].shape[0], cross_past[0].shape[2], self._encoder_width)
        else:
            states = inputs["encoder_hidden_states"]
        cache = transformers.EncoderDecoderCache(build_cache(self_past), build_cache(cross_past))
        mask = {"attention_mask": inputs["encoder_attention_mask"]} if "encoder_attention_mask" in inputs else {}
        logits = self.model(
            encoder_outputs=BaseModelOutput(states),
            decoder_input_ids=inputs["input_ids"],
            past_key_values=cache,
            use_cache=True,
            **mask,
        ).logits
        outputs = {"logits": logits}
        caches = {"decoder": cache.self_attention_cache} | (
            {} if cross_past else {"encoder": cache.cross_attention_cache}
        )
        for index in range(len(cache.self_attention_cache.layers)):
            for side, side_cache in caches.items():
                layer, name = side_cache.layers[index], f"{PRESENT_PREFIX}{index}.{side}"
                outputs[f"{name}.key"], outputs[f"{name}.value"] = layer.keys, layer.values
        return outputs


class EncoderWithCache(Part):
    """An encoder that also returns the decoder's cross-attention keys and values."""

    def __init__(self, encoder: Checkpoint) -> None:
        self.loaded, self._encoder = encoder.loaded, encoder

    def call_model(self, inputs: Tensors) -> Tensors:
        outputs = self._encoder.call_model(inputs)
        states = outputs["last_hidden_state"]
        ids = torch.zeros(states.shape[0], 1, dtype=torch.int64)
        step = Decoder(self._encoder, 0).call_model({"input_ids": ids, "encoder_hidden_states": states})
        return outputs | {name: tensor for name, tensor in step.items() if ".encoder." in name}


class DecoderInputs:
    """Seeded inputs for the first or a later decoder step, built on the encoder's actual outputs."""

    def __init__(self, decoder: Decoder, encoder_runs: list[ReferenceRun], *, has_past: bool) -> None:
        self._decoder, self._has_past, self._random = decoder, has_past, np.random.default_rng(0)
        self._longest_run, self._batched_run = encoder_runs[:2]
        config = decoder.model.config
        config = getattr(config, "decoder", config)
        self._vocab_size = decoder.loaded.traced.get_output_embeddings().weight.shape[0]
        self._context_length = (
            getattr(config, "max_target_positions", None) or get_context_length(config.to_dict()) or _LONG_PAST_LENGTH
        )

    def make_trace_feed(self) -> Arrays:
        return self._make_feed(self._batched_run, 3, 5)

    def make_check_feeds(self) -> list[Arrays]:
        return [
            self._make_feed(self._longest_run, 2, min(self._context_length - 6, _LONG_PAST_LENGTH)),
            self._make_feed(self._batched_run, 1, 7),
        ]

    def make_edge_case_feeds(self) -> list[Arrays]:
        return []

    def get_dynamic_axes(self, name: str) -> dict[int, str]:
        if name.startswith(PAST_PREFIX):
            return {
                0: "batch_size",
                2: "encoder_sequence_length" if ".encoder." in name else "past_decoder_sequence_length",
            }
        return {0: "batch_size", 1: "decoder_sequence_length" if name == "input_ids" else "encoder_sequence_length"}

    def _make_feed(self, encoder_run: ReferenceRun, new_length: int, past_length: int) -> Arrays:
        states = encoder_run.outputs["last_hidden_state"]
        ids = self._random.integers(self._vocab_size, size=(len(states), past_length + new_length))
        mask = (
            {"encoder_attention_mask": encoder_run.feed["attention_mask"]}
            if "attention_mask" in encoder_run.feed
            else {}
        )
        if not self._has_past:
            return {"input_ids": ids, "encoder_hidden_states": states, **mask}
        prefill_outputs = self._decoder.run(
            {"input_ids": ids[:, :past_length], "encoder_hidden_states": states, **mask}
        )
        return {
            "input_ids": np.ascontiguousarray(ids[:, past_length:]),
            **mask,
            **rename_present_to_past(prefill_outputs),
        }
