"""The results of a comparison on samples."""

from collections.abc import Sequence
from dataclasses import dataclass

MAX_EXAMPLES = 5


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    total: int | None = None  # if the value is a count, out of this many
    budget: float | None = None
    worst_kind: str | None = None  # the kind of input on which the value was measured, if there were several


@dataclass(frozen=True)
class Example:
    sample: str
    first: str  # the answer of each model
    second: str


@dataclass(frozen=True)
class TaskResults:
    figures: tuple[Figure, ...]
    examples: tuple[Example, ...] = ()  # those that differ most

    @property
    def within_budget(self) -> bool:
        return all(x.value / (x.total or 1) <= x.budget for x in self.figures if x.budget is not None)

    def __add__(self, other: TaskResults) -> TaskResults:
        return TaskResults(self.figures + other.figures, self.examples + other.examples)


def count_changes(
    name: str, sample_names: Sequence[str], first: Sequence[str], second: Sequence[str], distances: Sequence[float]
) -> TaskResults:
    """Count the answers that differ between `first` and `second`. Those with the largest `distances` are examples."""
    changed = sorted((i for i, answer in enumerate(first) if answer != second[i]), key=lambda i: -distances[i])
    examples = (Example(sample_names[i], first[i], second[i]) for i in changed[:MAX_EXAMPLES])
    return TaskResults((Figure(f"changed {name}", len(changed), len(first)),), tuple(examples))


def count_word_errors(first: Sequence[str], second: Sequence[str]) -> list[int]:
    """Return the edit distance in words between each pair of texts."""
    distances = []
    for first_text, second_text in zip(first, second, strict=True):
        row = list(range(len(second_text.split()) + 1))
        for word in first_text.split():
            previous_row, row = row, [row[0] + 1]
            for index, other_word in enumerate(second_text.split()):
                row.append(min(previous_row[index] + (word != other_word), previous_row[index + 1] + 1, row[-1] + 1))
        distances.append(row[-1])
    return distances


def compare_texts(name: str, sample_names: Sequence[str], first: Sequence[str], second: Sequence[str]) -> TaskResults:
    errors = count_word_errors(first, second)
    word_errors = Figure("word errors", sum(errors), max(sum(len(text.split()) for text in first), 1))
    return count_changes(name, sample_names, first, second, errors) + TaskResults((word_errors,))
