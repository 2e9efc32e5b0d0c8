"""Greedy decoding, for any model that predicts the next token."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from onnxweld.assets.model_assets import Settings, get_context_length
from onnxweld.graph.nodes import Array


@dataclass(frozen=True)
class GenerationConfig:
    start_token: int
    forced_tokens: Mapping[int, int]  # by position
    end_tokens: tuple[int, ...]
    context_length: int | None

    @staticmethod
    def from_settings(settings: Settings) -> GenerationConfig:
        """Read transformers' generation `settings`."""
        start = next((settings[key] for key in ("decoder_start_token_id", "bos_token_id") if key in settings), 0)
        forced = {position: token for position, token in settings.get("forced_decoder_ids", ()) if token is not None}
        if "forced_bos_token_id" in settings:
            forced[1] = settings["forced_bos_token_id"]
        no_timestamps = settings.get("no_timestamps_token_id")
        if forced and no_timestamps is not None and no_timestamps not in forced.values():
            forced[max(forced) + 1] = no_timestamps
        end_tokens = tuple(np.atleast_1d(settings.get("eos_token_id", [])).tolist())
        context_length = settings.get("max_target_positions") or get_context_length(settings)
        return GenerationConfig(start, forced, end_tokens, context_length)


def decode_greedily(
    predict_logits: Callable[[Array], Array], prompt: Array, config: GenerationConfig, max_new_tokens: int
) -> Array:
    """Return the tokens that follow `prompt`, [batch, new tokens], until every row has an end token.

    `predict_logits` takes all tokens so far, and returns the [batch, vocabulary] logits of the next.
    """
    tokens, prompt_length = prompt, prompt.shape[1]
    for position in range(prompt_length, prompt_length + max_new_tokens):
        next_tokens = predict_logits(tokens).argmax(axis=-1)
        if position in config.forced_tokens:
            next_tokens = np.full_like(next_tokens, config.forced_tokens[position])
        tokens = np.column_stack([tokens, next_tokens])
        if np.isin(tokens[:, prompt_length:], config.end_tokens).any(axis=1).all():
            break
    return tokens[:, prompt_length:]
