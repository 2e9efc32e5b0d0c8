"""The tensor names that Optimum and transformers.js use to connect an encoder and its decoders."""

from collections.abc import Mapping

from onnxweld.graph.nodes import Array

HIDDEN_STATE_NAME, LOGITS_NAME, CACHE_BRANCH_NAME = "last_hidden_state", "logits", "use_cache_branch"
PAST_PREFIX, PRESENT_PREFIX = "past_key_values.", "present."


def rename_present_to_past(outputs: Mapping[str, Array]) -> dict[str, Array]:
    """Return the cache tensors of `outputs` under the input names of the next step."""
    return {
        name.replace(PRESENT_PREFIX, PAST_PREFIX): array
        for name, array in outputs.items()
        if name.startswith(PRESENT_PREFIX)
    }
