"""A task of an encoder and its decoders, which are connected by the tensor names that Optimum uses."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Self

import onnx_ir as ir

from onnxweld.analysis.signature import Output, OutputRole, Signature
from onnxweld.assets.model_assets import ModelAssets
from onnxweld.config.specs import RewriteSpec
from onnxweld.errors import OnnxweldError
from onnxweld.graph.nodes import Feed
from onnxweld.graph.tensor_names import CACHE_BRANCH_NAME, HIDDEN_STATE_NAME, LOGITS_NAME, PAST_PREFIX, PRESENT_PREFIX
from onnxweld.inputs.samples import Samples
from onnxweld.tasks.encoder_decoder_runner import (
    DecoderPair,
    EncoderDecoderRunner,
    TeacherForcing,
    get_input_names,
    get_output_names,
    get_past_names,
)
from onnxweld.tasks.greedy import GenerationConfig
from onnxweld.tasks.task import Task

_STEP_INPUTS = {
    *("input_ids", "encoder_hidden_states", "encoder_attention_mask", "decoder_attention_mask"),
    *("cache_position", "position_ids", CACHE_BRANCH_NAME),
}
# Errors add up, and each component is measured together with those that were quantized before it.
_ENCODER_BUDGET_FRACTION, _PREFILL_BUDGET_FRACTION = 0.5, 0.8
_SYNTHETIC_TOKENS, _PREFIX_TOKENS, _MAX_TOKENS = 8, 32, 256
_COLLECTED_SAMPLE_COUNT, _COLLECTED_STEP_COUNT = 2, 2


class EncoderDecoderTask(Task):
    is_autoregressive = True

    def __init__(
        self, models: Mapping[str, ir.Model], encoder: str, decoder_pairs: Sequence[DecoderPair], assets: ModelAssets
    ) -> None:
        """`decoder_pairs` are alternatives, of which the first is the default."""
        decoders = (name for pair in decoder_pairs for name in (pair.prefill, pair.decode))
        super().__init__({name: models[name] for name in (encoder, *decoders)}, assets)
        self._decoder_pairs = decoder_pairs
        self._forcing = TeacherForcing(_SYNTHETIC_TOKENS, ignores_end_tokens=True)
        self._encoder_cache: dict[bytes, Feed] = {}

    @cached_property
    def signature(self) -> Signature:
        return replace(self.synthesizer.signature, outputs={LOGITS_NAME: Output(OutputRole.LOGITS, 3)})

    @property
    def budget_fraction(self) -> float:
        if self.component_under_test == self.entry_name:
            return _ENCODER_BUDGET_FRACTION
        return 1.0 if self.component_under_test in (None, self._decoder_pair.decode) else _PREFILL_BUDGET_FRACTION

    def with_models(self, models: Mapping[str, ir.Model]) -> Self:
        task = super().with_models(models)
        if task.entry is not self.entry:
            task._encoder_cache = {}
        return task

    def with_samples(self, samples: Samples | None, *, to_completion: bool = False) -> Self:
        task = self.with_models({})
        if samples is None or samples.is_synthetic:  # an end token then has no meaning
            task._forcing = TeacherForcing(_SYNTHETIC_TOKENS, ignores_end_tokens=True)
        else:
            task._forcing = TeacherForcing(_MAX_TOKENS if to_completion else _PREFIX_TOKENS)
        return task

    def with_int8_cache(self) -> Self:
        return self  # every step reads the cache

    def align_with(self, reference: Task) -> Self:
        if not isinstance(reference, EncoderDecoderTask):
            raise OnnxweldError("the first model is a single model, and the second is an encoder-decoder")
        if names := {*get_input_names(self.entry)} ^ {*get_input_names(reference.entry)}:
            raise OnnxweldError(f"the encoders have different inputs: only one has {min(names)!r}")
        task = self.with_models({})
        task._forcing = reference._forcing
        return task

    def get_component_spec(self, name: str, spec: RewriteSpec) -> RewriteSpec:
        interface = spec.interface
        if interface.pool or interface.normalize:
            raise OnnxweldError(
                "--pool and --normalize would leave the decoder without its input; name the encoder's file"
            )
        if interface.speculate or spec.precision.cache != "float":
            raise OnnxweldError("--speculate and --cache are for language models without an encoder")
        if spec.target.genai:  # it pads nothing, and shares no buffer between past and present
            interface = replace(interface, padding="any", last_logits=False)
            return replace(spec, interface=interface, target=replace(spec.target, genai=False))
        return replace(spec, interface=replace(interface, last_logits=False)) if name == self.entry_name else spec

    def collect_component_samples(self, samples: Samples | None) -> Mapping[str, Samples | None]:
        if samples is None:
            return dict.fromkeys(self.models)
        stride = len(samples.feeds) if samples.is_synthetic else -(-len(samples.feeds) // _COLLECTED_SAMPLE_COUNT)
        subset = replace(samples, feeds=samples.feeds[::stride], kinds=())
        collected = {self.entry_name: subset}
        for pair in self._decoder_pairs:
            with self._open_runner(pair, TeacherForcing(_COLLECTED_STEP_COUNT, ignores_end_tokens=True)) as runner:
                steps = [step for feed in subset.feeds for step in runner.run_decoder(feed, ())]
            for name in (pair.prefill, pair.decode):
                feeds = [step.feed for step in steps if step.component == name]
                collected[name] = replace(subset, feeds=feeds, origin=f"the encoder's output for {samples.origin}")
        return collected

    def can_generate(self, samples: Samples) -> bool:
        return True

    @contextmanager
    def open(
        self, provider: str = "cpu", *, threads: int | None = None, for_benchmark: bool = False
    ) -> Iterator[EncoderDecoderRunner]:
        with self._open_runner(self._decoder_pair, self._forcing, provider, threads) as runner:
            yield replace(runner, encoder_cache=None) if for_benchmark else runner

    @property
    def _decoder_pair(self) -> DecoderPair:
        pairs = self._decoder_pairs
        return next((pair for pair in pairs if self.component_under_test in (pair.prefill, pair.decode)), pairs[0])

    @contextmanager
    def _open_runner(
        self, pair: DecoderPair, forcing: TeacherForcing, provider: str = "cpu", threads: int | None = None
    ) -> Iterator[EncoderDecoderRunner]:
        tests_decoder = self.component_under_test not in (None, self.entry_name)
        config = GenerationConfig.from_settings(self.assets.generation_config)
        with ExitStack() as stack:
            encoder_cache = self._encoder_cache if tests_decoder else None
            yield EncoderDecoderRunner(self, pair, config, forcing, encoder_cache, provider, threads, stack)


def find_encoder_decoder(models: Mapping[str, ir.Model], assets: ModelAssets) -> EncoderDecoderTask | None:
    """Return the task of `models`, or None unless they are one encoder and its decoders."""
    decoders = {name: model for name, model in models.items() if _is_decoder(model)}
    encoders = [name for name in models if name not in decoders]
    if len(encoders) != 1 or not decoders or HIDDEN_STATE_NAME not in get_output_names(models[encoders[0]]):
        return None
    encoder_returns_cache = any(name.startswith(PRESENT_PREFIX) for name in get_output_names(models[encoders[0]]))
    merged = [
        name for name, model in decoders.items() if encoder_returns_cache or CACHE_BRANCH_NAME in get_input_names(model)
    ]
    with_past = [name for name, model in decoders.items() if name not in merged and get_past_names(model)]
    without_past = [name for name in decoders if name not in (*merged, *with_past)]
    pairs = [DecoderPair(name, name) for name in merged]
    if len(without_past) == len(with_past) == 1:
        pairs.append(DecoderPair(*without_past, *with_past))
    elif with_past:
        return None
    else:
        pairs += [DecoderPair(name, name) for name in without_past]
    return EncoderDecoderTask(models, encoders[0], pairs, assets)


def _is_decoder(model: ir.Model) -> bool:
    names = get_input_names(model)
    attends_to_encoder = any(name == "encoder_hidden_states" or ".encoder." in name for name in names)
    has_known_inputs = all(name in _STEP_INPUTS or name.startswith(PAST_PREFIX) for name in names)
    return attends_to_encoder and has_known_inputs and "input_ids" in names and LOGITS_NAME in get_output_names(model)
