"""Terminal output. Names come from the model, so markup and control characters in them are never interpreted."""

import dataclasses
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text


def escape_control_characters(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def print_line(text: str, style: str = "") -> None:
    Console().print(Text(escape_control_characters(text), style), soft_wrap=True)


def print_fields(rows: Iterable[tuple[str, str]]) -> None:
    for name, text in rows:
        style = "yellow" if name.isupper() else "dim"
        Console().print(Text.assemble((f"  {name:<13}", style), escape_control_characters(text)), soft_wrap=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
    for title in header:
        table.add_column(Text(escape_control_characters(title)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(escape_control_characters(str(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def print_json(data: object) -> None:
    print(json.dumps(_convert_to_json_data(data), indent=2, default=str))


@contextmanager
def show_progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a progress callback, which updates a live line on a terminal and otherwise logs one line per stage."""
    console, started_stages = Console(file=sys.stderr), set()
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[remaining]}"),
    )
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as live:
        task = live.add_task("", total=None, remaining="")

        def update_progress(stage: str, completed_count: int, total: int) -> None:
            if stage not in started_stages:
                started_stages.add(stage)
                if not console.is_terminal and len(started_stages) > 1:  # an error in the first stage is the only line
                    print(escape_control_characters(stage), file=sys.stderr, flush=True)
            remaining_seconds = (
                (live.tasks[0].elapsed or 0) * (total - completed_count) / completed_count
                if completed_count > total / 10
                else 0
            )
            text = f"about {timedelta(seconds=round(remaining_seconds))} left" if remaining_seconds else ""
            live.update(
                task,
                description=escape_control_characters(stage),
                completed=completed_count,
                total=total or None,
                remaining=text,
            )

        yield update_progress


def _convert_to_json_data(data: object) -> object:
    """Convert `data` to dicts, lists and scalars. JSON has no infinity, so a non-finite error becomes null."""
    if dataclasses.is_dataclass(data):
        data = vars(data) | ({"passed": data.passed} if hasattr(data, "passed") else {})
    if isinstance(data, Mapping):
        return {key: _convert_to_json_data(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_convert_to_json_data(item) for item in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
