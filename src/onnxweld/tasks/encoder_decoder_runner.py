"""Runs an encoder once, and a decoder for each token."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxweld.graph.nodes import F32, Array, Feed
from onnxweld.graph.tensor_names import (
    CACHE_BRANCH_NAME,
    HIDDEN_STATE_NAME,
    LOGITS_NAME,
    PAST_PREFIX,
    PRESENT_PREFIX,
    rename_present_to_past,
)
from onnxweld.inputs.token_feeds import get_required_inputs, get_static_size
from onnxweld.runtime.session import Session
from onnxweld.tasks.greedy import GenerationConfig, decode_greedily
from onnxweld.tasks.task import Observation, Task

_MAX_ENCODER_CACHE_BYTES = 1 << 30
_POSITION_OFFSET = 2  # some models count positions from 2


@dataclass(frozen=True)
class DecoderPair:
    """The components that run the first step and the later ones. A merged decoder is both."""

    prefill: str
    decode: str


@dataclass(frozen=True)
class TeacherForcing:
    """The decoder inputs of each sample's first run. Later runs are fed the same, so their logits are comparable."""

    max_tokens: int
    ignores_end_tokens: bool = False
    tokens_by_sample: dict[bytes, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class Step:
    component: str
    feed: Feed  # complete for the encoder and the first two steps; later, only the inputs that changed
    outputs: Mapping[str, Any]


@dataclass(frozen=True)
class EncoderDecoderRunner:
    """A `Runner` that loads each component when it is first run."""

    task: Task
    decoders: DecoderPair
    config: GenerationConfig
    forcing: TeacherForcing
    encoder_cache: dict[bytes, Feed] | None  # the encoder's outputs by sample, shared between runners
    provider: str
    threads: int | None
    stack: ExitStack
    _sessions: dict[str, Session] = field(default_factory=dict)

    def run(
        self, samples: Sequence[Feed], output_names: Collection[str], extra_inputs: Feed | None = None
    ) -> Iterator[Iterable[Observation]]:
        tests_encoder = self.task.component_under_test == self.task.entry_name
        for sample in samples:
            if tests_encoder and LOGITS_NAME not in output_names:
                steps = [self._run_encoder(sample, output_names)]
            elif tests_encoder:  # the decoder is exact, so one run on all tokens is equivalent to a run for each
                if _hash_sample(sample) not in self.forcing.tokens_by_sample:
                    self.run_decoder(sample, ())
                tokens = self.forcing.tokens_by_sample[_hash_sample(sample)]
                inputs = self._get_decoder_inputs(sample, extra_inputs or {})
                steps = [self._run_step(self.decoders.prefill, inputs, tokens, 0, output_names)]
            else:
                steps = self.run_decoder(sample, output_names, extra_inputs)
            yield [Observation(sample, step.outputs) for step in steps]

    def run_decoder(self, sample: Feed, output_names: Collection[str], extra_inputs: Feed | None = None) -> list[Step]:
        """Run a step for each forced token of `sample`. If it has none yet, decode it greedily and record them."""
        key, inputs, steps = _hash_sample(sample), self._get_decoder_inputs(sample, extra_inputs or {}), list[Step]()
        if (tokens := self.forcing.tokens_by_sample.get(key)) is None:
            self.forcing.tokens_by_sample[key] = self._decode(inputs, output_names, steps)[:, :-1]
        else:
            for length in range(1, tokens.shape[1] + 1):
                self._append_step(steps, inputs, tokens[:, :length], output_names)
        return steps

    def generate(self, sample: Feed) -> list[int]:
        return list(self._decode(self._get_decoder_inputs(sample, {}), (), [])[0].tolist())

    def time(self, feed: Feed, repeats: int) -> list[float]:
        """Return the seconds spent in the sessions, without the transfers between their workers."""
        totals = [self._sum_seconds()]
        for _ in range(repeats):
            self.run_decoder(feed, ())
            totals.append(self._sum_seconds())
        return list(np.diff(totals).tolist())

    def profile(self, feed: Feed) -> dict[str, float]:
        """Return the seconds by operator, counting the second step for all later ones."""
        steps, seconds = [self._run_encoder(feed, ()), *self.run_decoder(feed, ())], Counter[str]()
        for step, count in zip(steps, (1, 1, len(steps) - 2), strict=False):
            seconds.update({op: count * x for op, x in self._get_session(step.component).profile(step.feed).items()})
        return dict(seconds.most_common())

    def peak_memory(self) -> int | None:
        return sum(session.get_peak_memory() or 0 for session in self._sessions.values()) or None

    def _sum_seconds(self) -> float:
        return sum(session.get_run_seconds() for session in self._sessions.values())

    def _decode(self, inputs: Feed, output_names: Collection[str], steps: list[Step]) -> Array:
        """Decode greedily, append each step to `steps`, and return all tokens from the start token on."""

        def predict_logits(tokens: Array) -> Array:
            return np.asarray(
                self._append_step(steps, inputs, tokens, [*output_names, LOGITS_NAME]).outputs[LOGITS_NAME][:, -1]
            )

        config, max_tokens = self.config, self.forcing.max_tokens
        if self.forcing.ignores_end_tokens:
            config = replace(config, end_tokens=())
        if config.context_length:
            max_tokens = min(max_tokens, config.context_length - _POSITION_OFFSET)
        prompt = np.full((len(inputs["encoder_hidden_states"]), 1), config.start_token)
        return np.hstack([prompt, decode_greedily(predict_logits, prompt, config, max_tokens)])

    def _append_step(self, steps: list[Step], inputs: Feed, tokens: Array, output_names: Collection[str]) -> Step:
        component = self.decoders.decode if steps else self.decoders.prefill
        start = len(steps) if get_past_names(self.task.models[self.decoders.decode]) else 0
        if not steps:
            presents = [
                name for name in get_output_names(self.task.models[component]) if name.startswith(PRESENT_PREFIX)
            ]
            output_names = [*output_names, *presents]
        elif start:  # from the third step on, the worker holds all inputs that do not change
            inputs = inputs | rename_present_to_past(steps[0].outputs) if start == 1 else {}
        steps.append(self._run_step(component, inputs, tokens, start, output_names))
        return steps[-1]

    def _run_encoder(self, sample: Feed, output_names: Collection[str] | None = None) -> Step:
        name, feed = self.task.entry_name, _select_inputs(sample, self.task.entry)
        return Step(name, feed, self._get_session(name).run(feed, outputs=output_names))

    def _get_decoder_inputs(self, sample: Feed, extra_inputs: Feed) -> Feed:
        cache, key = {} if self.encoder_cache is None else self.encoder_cache, _hash_sample(sample)
        outputs = cache.get(key) or dict(self._run_encoder(sample | extra_inputs).outputs)
        if (len(cache) + 1) * sum(array.nbytes for array in outputs.values()) < _MAX_ENCODER_CACHE_BYTES:
            cache[key] = outputs
        states = outputs[HIDDEN_STATE_NAME]
        mask = sample.get("attention_mask", np.ones(states.shape[:2]))
        return {
            "encoder_hidden_states": states,
            "encoder_attention_mask": mask,
            **rename_present_to_past(outputs),
            **extra_inputs,
        }

    def _run_step(self, component: str, inputs: Feed, tokens: Array, start: int, output_names: Collection[str]) -> Step:
        """Feed `tokens` from position `start` on to the decoder `component`."""
        model, positions = self.task.models[component], np.arange(start, tokens.shape[1])
        feed = inputs | {
            "input_ids": tokens[:, start:],
            "decoder_attention_mask": np.ones_like(tokens),
            "cache_position": positions,
            "position_ids": np.tile(positions, (len(tokens), 1)),
            CACHE_BRANCH_NAME: np.array([start > 0]),
        }
        feed = _select_inputs(feed if start else _make_empty_cache(model, len(tokens)) | feed, model)
        carry = {
            x: x.replace(PAST_PREFIX, PRESENT_PREFIX) for x in get_past_names(model) if start and ".encoder." not in x
        }
        return Step(component, feed, self._get_session(component).run(feed, outputs=output_names, carry=carry))

    def _get_session(self, component: str) -> Session:
        if component not in self._sessions:
            session = Session(self.task.models[component], provider=self.provider, threads=self.threads)
            self._sessions[component] = self.stack.enter_context(session)
        return self._sessions[component]


def get_input_names(model: ir.Model) -> list[str]:
    return [str(value.name) for value in get_required_inputs(model)]


def get_output_names(model: ir.Model) -> list[str]:
    return [str(value.name) for value in model.graph.outputs]


def get_past_names(model: ir.Model) -> list[str]:
    return [name for name in get_input_names(model) if name.startswith(PAST_PREFIX)]


def _make_empty_cache(model: ir.Model, batch_size: int) -> Feed:
    pasts = (value for value in model.graph.inputs if str(value.name).startswith(PAST_PREFIX))
    return {str(x.name): np.zeros([batch_size, *(get_static_size(x, axis) or 0 for axis in (1, 2, 3))]) for x in pasts}


def _select_inputs(feed: Feed, model: ir.Model) -> Feed:
    """Return the arrays of `feed` that `model` takes, cast to its input types."""
    dtypes = {str(value.name): (value.dtype or F32).numpy() for value in get_required_inputs(model)}
    return {name: array.astype(dtypes[name], copy=False) for name, array in feed.items() if name in dtypes}


def _hash_sample(sample: Feed) -> bytes:
    digest = hashlib.sha1(usedforsecurity=False)
    for name, array in sorted(sample.items()):
        digest.update(f"{name}{array.shape}".encode() + array.tobytes())
    return digest.digest()
