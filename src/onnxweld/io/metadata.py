"""Reads and writes the `onnxweld.*` metadata: the settings that a model was written with, and its origin."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from typing import Any, get_args

import onnx_ir as ir

from onnxweld.config.specs import BudgetLevel, BudgetSpec, InterfaceSpec, Pool, Precision, PrecisionSpec
from onnxweld.errors import OnnxweldError

NARROWING, RUNTIME, BUDGET, OPTIONS = (f"onnxweld.{key}" for key in ("narrowing", "runtime", "budget", "options"))
RIGHT_PADDING = "--padding right"
MAY_MASK_WHOLE_ROWS = "onnxweld: a query that sees no key has no defined result"  # the doc string of an unfused Softmax


@dataclass(frozen=True)
class StoredSettings:
    interface: InterfaceSpec
    precision: PrecisionSpec
    budget: BudgetSpec
    output_kinds: Mapping[str, str] = field(default_factory=dict)  # empty in a model that stores no budget


def get_narrowing_flags(model: ir.Model) -> list[str]:
    return [flag for flag in model.metadata_props.get(NARROWING, "").split("; ") if flag]


def is_right_padded(model: ir.Model) -> bool:
    return RIGHT_PADDING in get_narrowing_flags(model)


def read_settings(model: ir.Model, *, ignored_flags: Iterable[str] = ()) -> StoredSettings:
    """Return the settings that `model` was written with, without `ignored_flags`."""
    flags = [flag.partition(" ")[::2] for flag in get_narrowing_flags(model) if flag not in set(ignored_flags)]
    try:
        interface, precision = _parse_flags(flags)
        return StoredSettings(interface, precision, *_parse_budget(model, precision))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise OnnxweldError(f"the model's onnxweld metadata is malformed: {error!r}") from error


def record_narrowing(model: ir.Model, flags: Iterable[str], runtime: str) -> None:
    """Add `flags` to those that `model` was narrowed with before, and store the oldest `runtime` that it runs on."""
    if merged := dict.fromkeys([*get_narrowing_flags(model), *flags]):
        model.metadata_props[NARROWING] = "; ".join(merged)
    model.metadata_props[RUNTIME] = runtime


def record_budget(model: ir.Model, budget: BudgetSpec, output_kinds: Mapping[str, str]) -> None:
    model.metadata_props[BUDGET] = json.dumps(asdict(budget) | {"outputs": dict(output_kinds)})


def record_origin(model: ir.Model, source: str | None, commit: str | None, flags: Iterable[str]) -> None:
    """Store where `model` came from. `source` is a Hub id or a bare name, since a path would expose the machine."""
    entries = {"source": source, "commit": commit, "options": " ".join(flags), "version": version("onnxweld")}
    for key, value in entries.items():
        model.metadata_props.pop(f"onnxweld.{key}", None)
        model.metadata_props.update({f"onnxweld.{key}": value} if value else {})


def _parse_flags(flags: list[tuple[str, str]]) -> tuple[InterfaceSpec, PrecisionSpec]:
    values: dict[str, Any] = dict(flags)
    dims = (value.rpartition("=") for flag, value in flags if flag == "--dim")
    interface = InterfaceSpec(
        outputs=tuple(values["--outputs"].split(",")) if "--outputs" in values else (),
        dims={name: int(size) for name, _, size in dims},
        padding="right" if "--padding" in values else "any",
        skip_padding="--skip-padding" in values,
        last_logits="--last-logits" in values,
        speculate="--speculate" in values,
        pool=_check_choice(values.get("--pool"), (None, *get_args(Pool))),
        normalize="--normalize" in values,
    )
    weights = _check_choice(values.get("--precision", "fp32"), get_args(Precision))
    return interface, PrecisionSpec(weights=weights, cache="int8" if "--cache" in values else "float")


def _parse_budget(model: ir.Model, precision: PrecisionSpec) -> tuple[BudgetSpec, dict[str, str]]:
    """Read the stored budget or, in a model of format version 1, the limits among its options."""
    if BUDGET in model.metadata_props:
        entries = json.loads(model.metadata_props[BUDGET])
    else:
        limits = re.findall(r"--max-(error|changed) ([-+.\de]+)", model.metadata_props.get(OPTIONS, ""))
        entries = {"level": precision.budget_level} | {f"max_{name}": limit for name, limit in limits}
    budget = BudgetSpec(
        level=_check_choice(entries["level"], get_args(BudgetLevel)),
        pool=_check_choice(entries.get("pool"), (None, *get_args(Pool))),
    )
    max_error, max_changed = (
        None if entries.get(x) is None else float(entries[x]) for x in ("max_error", "max_changed")
    )
    return replace(budget, max_error=max_error, max_changed=max_changed), dict(entries.get("outputs", {}))


def _check_choice(value: Any, choices: tuple[Any, ...]) -> Any:
    if value not in choices:
        raise ValueError(f"{value!r} is not one of {choices}")
    return value
