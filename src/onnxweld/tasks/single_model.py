"""A task of one component: a single pass or, for a model with a cache, a prompt and decode steps."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.signature import OutputRole
from onnxweld.assets.model_assets import ModelAssets
from onnxweld.config.specs import RewriteSpec
from onnxweld.errors import OnnxweldError
from onnxweld.execute.float_cache import wrap_with_float_cache
from onnxweld.execute.partitions import exceeds_host_memory, run_partitioned
from onnxweld.execute.randomness import make_deterministic
from onnxweld.graph.nodes import Array, Feed
from onnxweld.inputs.samples import Samples
from onnxweld.inputs.synthetic import Scenario
from onnxweld.inputs.texts import get_token_limit
from onnxweld.inputs.token_feeds import count_tokens, make_text_feed, slice_tokens
from onnxweld.runtime.session import Session
from onnxweld.tasks.greedy import GenerationConfig, decode_greedily
from onnxweld.tasks.task import Observation, Runner, Task

_LONG_PROMPT_TOKENS = 512
_LONG_PROMPT_STEPS, _LONG_PROMPT_STEPS_WITH_ALL_LOGITS = 32, 4
_INT8_CACHE_STEPS = 2
_FEEDBACK_INTERVAL = 4  # a step costs as much as a short prompt, so one sample in this many ends in one
_MAX_NEW_TOKENS = 32


class SingleModelTask(Task):
    def __init__(self, name: str, model: ir.Model, assets: ModelAssets) -> None:
        super().__init__({name: model}, assets)
        self._original = model
        self._has_int8_cache = False

    def with_samples(self, samples: Samples | None, *, to_completion: bool = False) -> Self:
        return self

    def with_int8_cache(self) -> Self:
        task = self.with_models({})
        task._has_int8_cache = True
        return task

    def align_with(self, reference: Task) -> Self:
        if not isinstance(reference, type(self)):
            raise OnnxweldError("the first model is an encoder-decoder, and the second is a single model")
        for side in ("inputs", "outputs"):
            expected, actual = (
                {str(value.name) for value in getattr(task.entry.graph, side) if value.const_value is None}
                for task in (reference, self)
            )
            if expected != actual:
                raise OnnxweldError(f"the models have different {side}: only one has {min(expected ^ actual)!r}")
        return reference.with_candidate(self.entry)

    def get_component_spec(self, name: str, spec: RewriteSpec) -> RewriteSpec:
        return spec

    def collect_component_samples(self, samples: Samples | None) -> Mapping[str, Samples | None]:
        return {self.entry_name: samples}

    def can_generate(self, samples: Samples) -> bool:
        return samples.is_text and bool(self.get_fed_back_outputs(samples.feeds))

    def get_fed_back_outputs(self, samples: Sequence[Feed]) -> Collection[str]:
        has_steps = any(len(self.split_into_steps(sample, index)[0]) > 1 for index, sample in enumerate(samples))
        return self.signature.carried.values() if has_steps else ()

    @contextmanager
    def open(
        self, provider: str = "cpu", *, threads: int | None = None, for_benchmark: bool = False
    ) -> Iterator[Runner]:
        with ExitStack() as stack:
            yield _SingleModelRunner(self, provider, threads, for_benchmark, stack)

    @property
    def is_partitioned(self) -> bool:
        # A quantized copy of a large model may fit, but the runtime holds its weights twice while it loads them.
        return exceeds_host_memory(self.entry) or exceeds_host_memory(self._original)

    def split_into_steps(self, sample: Feed, index: int) -> tuple[list[Feed], int]:
        """Return the feeds in which sample `index` passes through the cache, and how many of them are not observed.

        The second half of a long prompt is fed in steps, so that errors that grow with the context are observed even
        in a model that returns only the logits of the last token.
        """
        signature = self.signature
        length = count_tokens(sample, signature)
        if not signature.carried or not {x.name for x in self.entry.graph.outputs} >= {*signature.carried.values()}:
            return [sample], 0
        if length > _LONG_PROMPT_TOKENS:
            outputs = signature.outputs.values()
            has_all_logits = any(x.token_axis is not None and x.role is not OutputRole.CACHE for x in outputs)
            step_count = _LONG_PROMPT_STEPS_WITH_ALL_LOGITS if has_all_logits else _LONG_PROMPT_STEPS
            stops, unobserved_count = np.linspace(length // 2, length, step_count + 1).astype(int).tolist(), 1
        elif self._has_int8_cache:
            stops, unobserved_count = list(range(max(length - _INT8_CACHE_STEPS, 1), length + 1)), 1
        else:
            stops, unobserved_count = [length] if index % _FEEDBACK_INTERVAL else [length - 1, length], 0
        if len(stops) < 2 or length < 2:
            return [sample], 0
        spans = (slice_tokens(sample, self.entry, signature, start, stop) for start, stop in pairwise([0, *stops]))
        steps = list(filter(None, spans))
        return (steps, unobserved_count) if len(steps) == len(stops) else ([sample], 0)


@dataclass(frozen=True)
class _SingleModelRunner:
    task: SingleModelTask
    provider: str
    threads: int | None
    for_benchmark: bool
    stack: ExitStack

    def run(
        self, samples: Sequence[Feed], output_names: Collection[str], extra_inputs: Feed | None = None
    ) -> Iterator[Iterable[Observation]]:
        splits = [self.task.split_into_steps(x | (extra_inputs or {}), index) for index, x in enumerate(samples)]
        if self.task.is_partitioned:
            return self._observe_partitioned(splits, output_names)
        return (self._observe(steps, unobserved_count, output_names) for steps, unobserved_count in splits)

    def generate(self, sample: Feed) -> list[int]:
        model, signature, assets = self.task.entry, self.task.signature, self.task.assets
        logits_name = next(name for name, x in signature.outputs.items() if x.role is not OutputRole.CACHE)
        prompt = sample[signature.sequences[0].input][:1]

        def predict_logits(tokens: Array) -> Array:
            length = tokens.shape[1]
            start = length - 1 if length > prompt.shape[1] else 0
            full_feed = make_text_feed(model, signature, tokens[0].tolist(), [0] * length)
            feed = slice_tokens(full_feed, model, signature, start, length)
            assert feed is not None
            feed = self._drop_carried(feed) if start else feed
            return np.asarray(
                self._session.run(feed, outputs=[logits_name], carry=signature.carried)[logits_name][:1, -1]
            )

        config = replace(GenerationConfig.from_settings(assets.generation_config), forced_tokens={})
        max_new_tokens = min(_MAX_NEW_TOKENS, get_token_limit(model, signature, assets) - prompt.shape[1])
        return list(decode_greedily(predict_logits, prompt, config, max_new_tokens)[0].tolist())

    def time(self, feed: Feed, repeats: int) -> list[float]:
        if not self.for_benchmark and exceeds_host_memory(self.task.entry):  # it loses to every candidate that fits
            return [float(sys.maxsize)] * repeats
        return self._session.time(feed, repeats)

    def profile(self, feed: Feed) -> dict[str, float]:
        return self._session.profile(feed)

    def peak_memory(self) -> int | None:
        return self._session.get_peak_memory()

    @cached_property
    def _session(self) -> Session:
        model = self.task.entry if self.for_benchmark else make_deterministic(wrap_with_float_cache(self.task.entry))
        return self.stack.enter_context(Session(model, provider=self.provider, threads=self.threads))

    def _observe(
        self, steps: Sequence[Feed], unobserved_count: int, output_names: Collection[str]
    ) -> Iterator[Observation]:
        carry = self.task.signature.carried if len(steps) > 1 else None
        for index, feed in enumerate(steps):
            names = output_names if index >= unobserved_count else ()
            outputs = self._session.run(self._drop_carried(feed) if index else feed, outputs=names, carry=carry)
            if index >= unobserved_count:
                yield Observation(feed, outputs)

    def _observe_partitioned(
        self, splits: Sequence[tuple[list[Feed], int]], output_names: Collection[str]
    ) -> Iterator[Iterable[Observation]]:
        carried = self.task.signature.carried
        scenarios = [
            Scenario("", [first, *map(self._drop_carried, later)], carried if later else {})
            for (first, *later), _ in splits
        ]
        results = run_partitioned(self.task.entry, scenarios, output_names, optimize=True, provider=self.provider)
        for (steps, unobserved_count), outputs in zip(splits, results, strict=True):
            yield list(map(Observation, steps, outputs, strict=True))[unobserved_count:]

    def _drop_carried(self, feed: Feed) -> Feed:
        carried = self.task.signature.carried
        return {name: array for name, array in feed.items() if name not in carried}
