"""Collects activation statistics, and builds the quantization candidates of each layer group from them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from onnxweld.graph.nodes import Array, Feed
from onnxweld.progress import Stage, report_stage
from onnxweld.quantize.activations import ActivationStatistics, StaticRange
from onnxweld.quantize.bounds import is_normalized
from onnxweld.quantize.candidate import SUBSAMPLE_SIZE, QuantizationCandidate
from onnxweld.quantize.context import QuantContext
from onnxweld.quantize.layers import LayerGroup
from onnxweld.quantize.observe import observe_values
from onnxweld.quantize.observers import Observer, emit_channel_min_max, emit_element_count
from onnxweld.quantize.parallel import map_in_parallel
from onnxweld.quantize.ranges import compute_static_ranges, find_uint8_values
from onnxweld.quantize.schemes import UNCHANGED, Fallbacks, Scheme, is_scheme_supported, select_decode_schemes
from onnxweld.quantize.weighted.image_convolution import is_uint8_faster

_MAX_HESSIAN_ELEMENTS = 1 << 28  # per pass over the feeds; a model with more takes several passes
_ROWS_PER_FLUSH = 512
_MIN_TOKENS_FOR_STATIC_RANGE = 1000  # fewer would miss extremes that other inputs reach

# The schemes that are valid for each group, from the preferred one to the most accurate.
Candidates = dict[LayerGroup, dict[Scheme, QuantizationCandidate]]


class _StatisticsCollector:
    """An accumulator of one group's `ActivationStatistics`.

    Rows are normalized to unit length, so that a few tokens of large magnitude do not dominate the statistics.
    """

    def __init__(
        self, observers: Collection[Observer], in_features: int, tokens_per_feed: int, *, computes_hessian: bool
    ) -> None:
        self.observers, self._unreached_observers = observers, set(observers)
        self.token_count = 0
        self._hessian = np.zeros((in_features, in_features), np.float32) if computes_hessian else None
        self._square_sums, self._fourth_power_sums = np.zeros((2, in_features), np.float32)
        self._tokens_per_feed = tokens_per_feed
        self._min_max = np.zeros((in_features, 2), np.float32)
        self._sampled_tokens: list[Array] = []
        self._sampled_norms: list[Array] = []
        self._pending_rows: list[Array] = []

    def add_observations(self, observations: Mapping[Observer, Array]) -> None:
        for observer in filter(observations.__contains__, self.observers):
            self._add_rows(observer, observations[observer])

    def _add_rows(self, observer: Observer, flat_values: Array) -> None:
        if flat_values.size:
            self._unreached_observers.discard(observer)
        rows = flat_values.reshape(-1, len(self._square_sums))
        norms = np.linalg.norm(rows, axis=1)
        is_valid = np.isfinite(norms) & (norms > 0)
        rows, norms = rows[is_valid], norms[is_valid]
        np.minimum(self._min_max[:, 0], rows.min(axis=0, initial=0), out=self._min_max[:, 0])
        np.maximum(self._min_max[:, 1], rows.max(axis=0, initial=0), out=self._min_max[:, 1])
        rows /= norms[:, None]
        stride = max(-(-len(rows) // self._tokens_per_feed), 1)
        self._sampled_tokens.append(rows[stride // 2 :: stride].copy())
        self._sampled_norms.append(norms[stride // 2 :: stride])
        self._pending_rows.append(rows)
        self.token_count += len(rows)
        if self._hessian is None or sum(map(len, self._pending_rows)) >= _ROWS_PER_FLUSH:
            self._flush_rows()

    def build_statistics(self) -> ActivationStatistics:
        self._flush_rows()
        return ActivationStatistics(
            tokens=np.concatenate(self._sampled_tokens).T.copy(),
            token_norms=np.concatenate(self._sampled_norms),
            channel_rms=self._square_sums**0.5,
            channel_l4_norm=self._fourth_power_sums**0.25,
            channel_min_max=self._min_max,
            token_count=self.token_count,
            is_complete=not self._unreached_observers,
            hessian=self._hessian,
        )

    def _flush_rows(self) -> None:
        if self._pending_rows:
            rows, self._pending_rows = np.concatenate(self._pending_rows), []
            if self._hessian is not None:
                self._hessian += rows.T @ rows
            squares = np.square(rows, out=rows)
            self._square_sums += squares.sum(axis=0)
            self._fourth_power_sums += np.einsum("ij,ij->j", squares, squares)


def calibrate_layers(context: QuantContext, chains: Sequence[Fallbacks], feeds: Sequence[Feed]) -> list[Candidates]:
    """Return the candidates for each of `chains`. If `feeds` is empty, no weight is read and no model is run."""
    candidates_by_chain = [
        {
            group: {
                scheme: QuantizationCandidate(group, scheme)
                for scheme in _select_schemes(context, group, fallbacks, None)
            }
            for group in context.groups
        }
        for fallbacks in chains
    ]
    observed_groups = [
        group
        for group in context.groups
        if feeds and context.get_input_observers(group[0]) and _is_quantizable(context, group, chains)
    ]
    needs_ranges = observed_groups and context.has_convolutions and not context.is_large
    row_counts, static_ranges = _measure_ranges(context, observed_groups, feeds) if needs_ranges else ({}, {})
    retains_hessians = sum(group[0].in_features ** 2 for group in observed_groups) <= _MAX_HESSIAN_ELEMENTS

    def build_candidates(collectors: dict[LayerGroup, _StatisticsCollector], group: LayerGroup) -> None:
        collector = collectors.pop(group)
        if not collector.token_count:
            return
        statistics = collector.build_statistics()
        [first_observer, *other_observers] = context.get_input_observers(group[0])
        statistics.row_count, statistics.static_ranges = row_counts.get(group, 1), static_ranges
        statistics.input_range = None if other_observers else static_ranges.get(first_observer.value_name)
        for fallbacks, candidates in zip(chains, candidates_by_chain, strict=True):
            schemes = _select_schemes(context, group, fallbacks, statistics)
            candidates[group] = {scheme: QuantizationCandidate(group, scheme, statistics) for scheme in schemes}
            candidates[group][schemes[0]].apply_gptq()
        if not retains_hessians:  # the fallback schemes then round to nearest, without GPTQ
            statistics.hessian = None

    completed_count = 0
    for collectors in _collect_statistics(context, observed_groups, feeds):
        for _ in (map if context.is_large else map_in_parallel)(
            partial(build_candidates, collectors), list(collectors)
        ):
            completed_count += 1
            report_stage(Stage.QUANTIZE_WEIGHTS, completed_count, len(observed_groups))
    return candidates_by_chain


def _is_quantizable(context: QuantContext, group: LayerGroup, chains: Sequence[Fallbacks]) -> bool:
    """Return whether any lossy scheme of `chains` could apply to `group`, regardless of its statistics."""
    adapted_chains = (
        consumer.operator.adapt_schemes(chain, consumer.layer, context.target)
        for chain in chains
        for consumer in context.layers[group[0]]
    )
    return context.exact_layers.isdisjoint(group) and any(len(schemes) > 1 for schemes in adapted_chains)


def _measure_ranges(
    context: QuantContext, groups: Sequence[LayerGroup], feeds: Sequence[Feed]
) -> tuple[dict[LayerGroup, float], dict[str, StaticRange]]:
    """Return each group's row count, which varies widely between convolutions, and each feature map's range."""
    size_observers = {
        group: Observer(str(context.layers[group[0]][0].node.outputs[0].name), emit_element_count) for group in groups
    }
    values = find_uint8_values(context.model)
    range_observers = [Observer(str(value.name), emit_channel_min_max) for value in values]
    feed_observations = []
    for observations in observe_values(context, [*size_observers.values(), *range_observers], feeds):
        feed_observations.append(observations)
        report_stage(Stage.MEASURE_RANGES, len(feed_observations), len(feeds))

    def count_elements(observer: Observer) -> float:
        return sum(
            float(observations[observer].sum()) for observations in feed_observations if observer in observations
        )

    def merge_min_max(observer: Observer) -> Array:
        min_max = np.stack([observations[observer].reshape(2, -1) for observations in feed_observations])
        return np.stack([min_max[:, 0].min(axis=0), min_max[:, 1].max(axis=0)])

    row_counts = {group: count_elements(observer) / group[0].out_features for group, observer in size_observers.items()}
    min_max_by_name = {observer.value_name: merge_min_max(observer) for observer in range_observers}
    return row_counts, compute_static_ranges(values, min_max_by_name)


def _select_schemes(
    context: QuantContext, group: LayerGroup, fallbacks: Fallbacks, statistics: ActivationStatistics | None
) -> Fallbacks:
    """Return the schemes of `fallbacks` that the target, the consumers of `group` and its `statistics` permit."""
    if not context.exact_layers.isdisjoint(group):
        return (UNCHANGED,)
    target, consumers = context.target, [consumer for layer in group for consumer in context.layers[layer]]
    activations = [consumer.activation for consumer in consumers if consumer.activation]

    def is_calibrated(scheme: Scheme) -> bool:
        if statistics is None:
            # Outlier channels go undetected, so a scale per row is safe only after a rotation.
            return not scheme.is_static and (scheme.is_rotated or not scheme.has_row_scales)
        if scheme.quantizes_output:
            return statistics.input_range is not None and all(
                is_uint8_faster(consumer.node, consumer.layer, statistics.static_ranges, target.cost_model)
                for consumer in consumers
            )
        if scheme.is_static:
            has_reliable_range = statistics.is_complete and statistics.token_count >= _MIN_TOKENS_FOR_STATIC_RANGE
            return has_reliable_range and all(map(is_normalized, activations))
        return True

    if group[0] in context.decode_layers:
        fallbacks = select_decode_schemes(fallbacks, group[0].in_features)
    dtype = group[0].weight_tensor.dtype
    schemes = tuple(
        scheme for scheme in fallbacks if is_scheme_supported(scheme, dtype, target) and is_calibrated(scheme)
    )
    for consumer in consumers:
        schemes = consumer.operator.adapt_schemes(schemes, consumer.layer, target)
    if activations or any(scheme.is_fp16 for scheme in fallbacks):
        return schemes
    # An embedding lookup has no activation to quantize, so only the block-wise schemes differ from each other.
    blockwise_schemes = (
        scheme
        for scheme in schemes
        if scheme.is_blockwise
        and all(consumer.operator.supports_scheme(scheme, consumer.layer, target) for consumer in consumers)
    )
    return (*blockwise_schemes, UNCHANGED)


def _collect_statistics(
    context: QuantContext, groups: Sequence[LayerGroup], feeds: Sequence[Feed]
) -> Iterator[dict[LayerGroup, _StatisticsCollector]]:
    """Partition `groups` so that the Hessians fit in memory, run `feeds` per partition, and yield its collectors."""
    partitions: list[list[LayerGroup]] = []
    remaining_elements = 0
    for group in groups:
        hessian_size = group[0].in_features ** 2
        remaining_elements -= hessian_size
        if remaining_elements < 0 and not (partitions and context.is_large):
            partitions.append([])
            remaining_elements = _MAX_HESSIAN_ELEMENTS - hessian_size
        partitions[-1].append(group)
    run_count = len(partitions) * len(feeds)
    for partition_index, partition in enumerate(partitions):
        tokens_per_feed = -(-SUBSAMPLE_SIZE // len(feeds))
        collectors = {
            group: _StatisticsCollector(
                context.get_input_observers(group[0]),
                group[0].in_features,
                tokens_per_feed,
                computes_hessian=not context.is_large,
            )
            for group in partition
        }
        observers = dict.fromkeys(observer for collector in collectors.values() for observer in collector.observers)
        report_stage(Stage.CALIBRATE, partition_index * len(feeds), run_count)
        for feed_count, observations in enumerate(observe_values(context, observers, feeds), 1):
            add_observations = partial(_StatisticsCollector.add_observations, observations=observations)
            list(map_in_parallel(add_observations, collectors.values()))
            if not context.is_large:
                report_stage(Stage.CALIBRATE, partition_index * len(feeds) + feed_count, run_count)
        yield collectors
