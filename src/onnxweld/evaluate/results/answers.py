"""Compares the labels, spans, entities, rankings, neighbours or transcripts in two models' outputs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np

from onnxweld.analysis.signature import OutputRole, Signature
from onnxweld.assets.model_assets import ModelAssets
from onnxweld.errors import OnnxweldError
from onnxweld.evaluate.results.records import Figure, TaskResults, compare_texts, count_changes
from onnxweld.graph.nodes import Array, Feed
from onnxweld.inputs.samples import Samples

_NEIGHBOUR_COUNT, _MAX_RANKED_SAMPLES = 10, 4000
_MAX_CLASS_COUNT = 127  # unless the configuration names that many labels


@dataclass(frozen=True)
class OutputPairs:
    """For each sample, the rows of each output, from the first model and from the second."""

    outputs_by_model: tuple[list[Feed], list[Feed]]
    signature: Signature
    samples: Samples
    sample_names: Sequence[str]
    assets: ModelAssets
    detokenize: Callable[[Sequence[int]], str]

    def get_rows(self, name: str) -> list[list[Array]]:
        """Return the rows of output `name`, by model and sample."""
        return [[rows[name] for rows in outputs] for outputs in self.outputs_by_model]

    def get_width(self, name: str) -> int:
        return int(self.outputs_by_model[0][0][name].shape[1])

    def get_token_ids(self, feed: Feed) -> list[int]:
        return feed[self.signature.sequences[0].input].ravel().tolist()

    def compute_distances(self, name: str) -> list[float]:
        return [float(np.nanmax(np.abs(first - second))) for first, second in zip(*self.get_rows(name), strict=True)]

    @cached_property
    def label_names(self) -> dict[int, str]:
        return {int(index): str(name) for index, name in (self.assets.config.get("id2label") or {}).items()}


def compare_answers(pairs: OutputPairs) -> TaskResults:
    """Compare the answers in the first output whose shape and role identify a task."""
    outputs = {name: x for name, x in pairs.signature.outputs.items() if name in pairs.outputs_by_model[0][0]}
    token_scores = [name for name, output in outputs.items() if (output.rank, output.token_axis) == (2, 1)]
    if len(token_scores) == 2:
        return _compare_spans(pairs, token_scores)
    for name, output in outputs.items():
        width = pairs.get_width(name)
        is_classifier = width <= _MAX_CLASS_COUNT or width == len(pairs.label_names)
        if output.role is OutputRole.EMBEDDINGS or (output.role is OutputRole.SCORES and not is_classifier):
            return _compare_neighbours(pairs, name)
        if output.role in (OutputRole.SCORES, OutputRole.PROBABILITIES, OutputRole.LOGITS):
            if output.rank != 3:
                return _compare_rankings(pairs, name) if width == 1 else _compare_labels(pairs, name)
            if pairs.assets.audio_config:
                return _compare_transcripts(pairs, name)
            if output.role is not OutputRole.LOGITS and output.token_axis is not None and pairs.samples.is_text:
                return _compare_entities(pairs, name)
    return TaskResults(())


def _compare_labels(pairs: OutputPairs, name: str) -> TaskResults:
    predictions = [[int(rows[0].argmax()) for rows in model_rows] for model_rows in pairs.get_rows(name)]
    first, second = ([pairs.label_names.get(index, str(index)) for index in indices] for indices in predictions)
    changes = count_changes("labels", pairs.sample_names, first, second, pairs.compute_distances(name))
    index_by_name = {label.lower(): index for index, label in pairs.label_names.items()}
    width, expected = pairs.get_width(name), {}
    for sample_index, label in enumerate(pairs.samples.labels):
        text = str(int(label) if isinstance(label, bool) else label).strip().lower().removesuffix(".0")
        if text in index_by_name or (text.isdecimal() and int(text) < width):
            expected[sample_index] = index_by_name[text] if text in index_by_name else int(text)
        elif label is not None and text != "-1":  # many data sets mark an unlabelled sample with -1
            known = ", ".join(list(pairs.label_names.values())[:8]) or f"0 to {width - 1}"
            raise OnnxweldError(f"the label {label!r} in {pairs.samples.origin} is none of the model's: {known}")
    return changes + _count_correct([[indices[i] == label for i, label in expected.items()] for indices in predictions])


def _count_correct(is_correct_by_model: Sequence[Sequence[bool]]) -> TaskResults:
    models = zip(("first", "second"), is_correct_by_model, strict=True)
    return TaskResults(tuple(Figure(f"right in the {name} model", sum(x), len(x)) for name, x in models if x))


def _compare_spans(pairs: OutputPairs, names: Sequence[str]) -> TaskResults:
    def decode_span(rows: Feed, feed: Feed) -> str:
        starts, ends = (np.nan_to_num(rows[name][0], nan=-np.inf) for name in names)
        stop = int((np.maximum.accumulate(starts) + ends).argmax()) + 1
        return pairs.detokenize(pairs.get_token_ids(feed)[int(starts[:stop].argmax()) : stop]).strip()

    def normalize_text(text: object) -> str:
        return "".join(str(text).lower().split())

    spans = [list(map(decode_span, outputs, pairs.samples.feeds, strict=True)) for outputs in pairs.outputs_by_model]
    expected = {index: normalize_text(x) for index, x in enumerate(pairs.samples.labels) if x is not None}
    is_correct = [[normalize_text(texts[index]) == text for index, text in expected.items()] for texts in spans]
    changes = count_changes("spans", pairs.sample_names, spans[0], spans[1], pairs.compute_distances(names[0]))
    return changes + _count_correct(is_correct)


def _compare_entities(pairs: OutputPairs, name: str) -> TaskResults:
    def decode_entities(rows: Array, feed: Feed) -> set[tuple[int, str]]:
        entities: list[tuple[int, str, list[int]]] = []  # the start, the type and the token ids
        token_ids, previous = pairs.get_token_ids(feed), "O"
        for position, index in enumerate(rows.argmax(axis=1)):
            tag = pairs.label_names.get(index, str(index) if index else "O")
            entity_type = tag.removeprefix("B-").removeprefix("I-")
            if tag != "O" and entity_type == previous and not tag.startswith("B-"):
                entities[-1][2].append(token_ids[position])
            elif tag != "O":
                entities.append((position, entity_type, [token_ids[position]]))
            previous = entity_type
        return {(start, f"{pairs.detokenize(ids).strip()} ({entity_type})") for start, entity_type, ids in entities}

    first, second = (list(map(decode_entities, x, pairs.samples.feeds, strict=True)) for x in pairs.get_rows(name))
    texts = [[", ".join(text for _, text in sorted(x)) or "none" for x in entities] for entities in (first, second)]
    lost_counts = list(map(len, map(set.difference, first, second, strict=True)))
    figures = (
        Figure("entities lost", sum(lost_counts), sum(map(len, first)) or 1),
        Figure("entities added", sum(map(len, map(set.difference, second, first, strict=True)))),
    )
    return count_changes("samples", pairs.sample_names, texts[0], texts[1], lost_counts) + TaskResults(figures)


def _compare_rankings(pairs: OutputPairs, name: str) -> TaskResults:
    """Rank the passages of each query, or all of them together if no query has several."""
    first, second = (np.array([rows[0, 0] for rows in model_rows]) for model_rows in pairs.get_rows(name))
    indices_by_query: dict[str, list[int]] = defaultdict(list)
    for index, query in enumerate(pairs.samples.queries):
        indices_by_query[query].append(index)
    groups = [np.array(x) for x in indices_by_query.values() if len(x) > 1] or [np.arange(len(first))]
    pair_count = swap_count = 0
    for indices in (group[:_MAX_RANKED_SAMPLES] for group in groups):
        first_order, second_order = (scores[indices, None] > scores[indices] for scores in (first, second))
        pair_count += int(first_order.sum())
        swap_count += int((first_order & ~second_order).sum())
    best = [[pairs.sample_names[int(x[scores[x].argmax()])] for x in groups] for scores in (first, second)]
    queries = [pairs.samples.queries[int(x[0])] if pairs.samples.queries else "all samples" for x in groups]
    distances = [float(np.abs(first - second)[group].max()) for group in groups]
    order = Figure("pairs in the same order", pair_count - swap_count, max(pair_count, 1))
    return count_changes("best results", queries, best[0], best[1], distances) + TaskResults((order,))


def _compare_neighbours(pairs: OutputPairs, name: str) -> TaskResults:
    vectors = [np.stack([rows.mean(axis=0) for rows in x[:_MAX_RANKED_SAMPLES]]) for x in pairs.get_rows(name)]
    units = [x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-30) for x in vectors]
    cosines = (units[0].astype(np.float64) * units[1]).sum(axis=1)
    count = min(_NEIGHBOUR_COUNT, len(cosines) // 4)
    figures = [Figure("mean cosine", float(cosines.mean())), Figure("lowest cosine", float(cosines.min()))]
    nearest = [np.argsort(np.eye(len(x)) * 4 - x @ x.T, axis=1, kind="stable")[:, : max(count, 1)] for x in units]
    if count:
        overlap = sum(len(set(x) & set(y)) for x, y in zip(nearest[0].tolist(), nearest[1].tolist(), strict=True))
        figures.append(Figure(f"same {count} nearest neighbours", overlap, count * len(cosines)))
    first, second = ([f"nearest: {pairs.sample_names[index]}" for index in indices[:, 0]] for indices in nearest)
    changes = count_changes("nearest neighbours", pairs.sample_names, first, second, list(-cosines))
    return TaskResults(tuple(figures)) + changes


def _compare_transcripts(pairs: OutputPairs, name: str) -> TaskResults:
    vocabulary = pairs.assets.read_json("vocab.json")
    characters = {index: character for character, index in vocabulary.items() if isinstance(index, int)}
    blank = pairs.assets.generation_config.get("pad_token_id", 0)

    def decode_ctc(rows: Array) -> str:
        """Merge repeated tokens, and then drop the blanks."""
        indices = (index for index, _ in groupby(rows.argmax(axis=1).tolist()) if index != blank)
        return "".join(characters.get(index, f"{index}|") for index in indices).replace("|", " ").strip()

    first, second = (list(map(decode_ctc, model_rows)) for model_rows in pairs.get_rows(name))
    return compare_texts("transcripts", pairs.sample_names, first, second)
