"""Builds small models that mark their padding by each common convention."""

import random
from dataclasses import dataclass

import numpy as np
from graphs import LOWEST, VOCABULARY_SIZE, WIDTH, Graph, add_layer_norm, add_linear, add_self_attention

CONVENTIONS = (
    "ones",
    "true is real",
    "true is padding",
    "float ones",
    "additive",
    "additive, 4-D",
    "ones, 4-D",
    "wider",
    "lengths",
    "pad id 0",
    "pad id 1",
)
EXTRA_COLUMN_COUNT = 3  # of a wider mask


@dataclass(frozen=True)
class PaddedModelSpec:
    """The specification of one model."""

    convention: str = "ones"
    is_causal: bool = False
    is_time_major: bool = False  # applies to the outputs
    has_logits: bool = False  # as the second output
    fill: float = LOWEST
    names: tuple = ("a", "b", "c", "d")  # of the ids, the mask and the two outputs; these imply no role
    seed: int = 0

    @staticmethod
    def from_seed(seed):
        rng = random.Random(seed)
        flags = (rng.random() < probability for probability in (0.5, 0.25, 0.5))
        names = rng.choice([PaddedModelSpec.names, ("tokens", "attention_mask", "logits", "hidden")])
        return PaddedModelSpec(rng.choice(CONVENTIONS), *flags, rng.choice([LOWEST, -np.inf, -1e9, -1e4]), names, seed)

    def build_model(self):
        graph = Graph(seed=self.seed)
        ids = graph.input(self.names[0], ["batch", "tokens"], np.int64)
        bias, states = self._build_attention_bias(graph, ids), graph.Gather(graph.weight(VOCABULARY_SIZE, WIDTH), ids)
        if self.is_causal:
            positions = graph.Range(0, ids.size(1), 1)
            bias = graph.Where(graph.Greater(positions, positions.unsqueeze(1)), LOWEST, bias)
        for _ in range(2):
            states = add_layer_norm(graph, add_self_attention(graph, states, bias) + states)
        states = states.transpose(1, 0, 2) if self.is_time_major else states
        logits = {self.names[3]: add_linear(graph, states, WIDTH, VOCABULARY_SIZE)} if self.has_logits else {}
        return graph.model(**{self.names[2]: states}, **logits)

    def make_feed(self, rows):
        """Return a right-padded feed for the token ids in `rows`."""
        lengths = np.array([len(row) for row in rows])
        token_mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.full(token_mask.shape, 1 if self.convention == "pad id 1" else 0)
        ids[token_mask] = np.concatenate(rows)
        additive = np.where(token_mask, 0, self.fill).astype(np.float32)
        masks = {
            "ones": token_mask.astype(np.int64),
            "true is real": token_mask,
            "true is padding": ~token_mask,
            "float ones": token_mask.astype(np.float32),
            "additive": additive,
            "additive, 4-D": additive[:, None, None],
            "ones, 4-D": token_mask.astype(np.int64)[:, None, None],
            "wider": np.pad(token_mask, ((0, 0), (0, EXTRA_COLUMN_COUNT)), constant_values=True).astype(np.int64),
            "lengths": lengths,
        }
        return {self.names[0]: ids} | ({self.names[1]: masks[self.convention]} if self.convention in masks else {})

    def _build_attention_bias(self, graph, ids):
        def add_mask_input(dtype, shape=("batch", "tokens")):
            return graph.input(self.names[1], shape, dtype)

        match self.convention:
            case "additive":
                return add_mask_input(np.float32).unsqueeze(1, 2)
            case "additive, 4-D":
                return add_mask_input(np.float32, ["batch", 1, 1, "tokens"])
            case "ones, 4-D":
                return graph.Where(add_mask_input(np.int64, ["batch", 1, 1, "tokens"]).cast(bool), 0.0, self.fill)
            case "float ones":
                return (1.0 - add_mask_input(np.float32).unsqueeze(1, 2)) * max(self.fill, LOWEST)
            case "ones":
                is_padding = graph.Equal(add_mask_input(np.int64), 0)
            case "true is real":
                is_padding = graph.Not(add_mask_input(bool))
            case "true is padding":
                is_padding = add_mask_input(bool)
            case "wider":
                is_padding = graph.Equal(add_mask_input(np.int64, ["batch", "room"]).slice(1, 0, ids.size(1)), 0)
            case "lengths":
                is_padding = graph.GreaterOrEqual(
                    graph.Range(0, ids.size(1), 1), add_mask_input(np.int64, ["batch"]).unsqueeze(1)
                )
            case _:
                is_padding = graph.Equal(ids, int(self.convention[-1]))
        return graph.Where(is_padding.unsqueeze(1, 2), self.fill, 0.0)
