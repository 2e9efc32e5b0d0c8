"""The public options, their validation, and the specs into which they are split."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from types import NoneType
from typing import Literal, get_args, get_origin, get_type_hints

from onnxweld.config.specs import (
    Activations,
    CacheType,
    InterfaceSpec,
    Padding,
    Pool,
    Precision,
    PrecisionSpec,
    RewriteSpec,
    SampleSpec,
    TargetName,
    TargetSpec,
)
from onnxweld.errors import OnnxweldError

Location = str | os.PathLike[str]

_SINGULAR_FLAGS = {"shapes": "--shape", "text_columns": "--text-column"}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `optimize`. Only the API and the pipeline's entry points read them; the rest takes specs."""

    fast: bool = False
    verify: bool = True
    strict: bool = False
    samples: Path | None = None
    text_columns: Collection[str] = ()
    tokenizer: str | None = None
    disable: Collection[str] = ()

    outputs: Collection[str] = ()
    dims: Mapping[str, int] = field(default_factory=dict)
    padding: Padding = "any"
    skip_padding: bool = False
    last_logits: bool = False
    pool: Pool | None = None
    normalize: bool = False

    precision: Precision = "fp32"
    max_error: float | None = None
    max_changed: float | None = None
    activations: Activations = "token"
    fp16_io: bool = False
    cache: CacheType = "float"

    target: TargetName = "cpu"
    opset: int | None = None
    runtime_version: str | None = None
    python: Location | None = None
    graph_capture: bool = False
    genai: bool = False
    speculate: bool = False

    tune: bool = False
    shapes: Collection[str] = ()

    def __post_init__(self) -> None:
        set_field = partial(object.__setattr__, self)
        set_field("samples", self.samples and Path(self.samples))
        for name in ("disable", "outputs", "shapes", "text_columns"):
            values = getattr(self, name)
            set_field(name, (values,) if isinstance(values, str) else tuple(values))
        self._check_values()
        self._check_combinations()
        if self.genai or self.speculate:
            set_field("genai", True)
            set_field("padding", "right")
            set_field("last_logits", not self.speculate)

    @property
    def sample_spec(self) -> SampleSpec:
        return SampleSpec(path=self.samples, text_columns=tuple(self.text_columns))

    @property
    def rewrite_spec(self) -> RewriteSpec:
        return RewriteSpec(
            interface=InterfaceSpec(
                outputs=tuple(self.outputs),
                dims=self.dims,
                padding=self.padding,
                skip_padding=self.skip_padding,
                last_logits=self.last_logits,
                speculate=self.speculate,
                pool=self.pool,
                normalize=self.normalize,
            ),
            precision=PrecisionSpec(
                weights=self.precision, activations=self.activations, cache=self.cache, fp16_io=self.fp16_io
            ),
            target=TargetSpec(
                name=self.target,
                opset=self.opset,
                runtime_version=self.runtime_version,
                graph_capture=self.graph_capture,
                genai=self.genai,
            ),
            disabled_rules=frozenset(self.disable),
        )

    def get_flags(self) -> list[str]:
        """Return the command's flags for the options that are not at their default. A path is cut to its name."""
        flags = []
        for option in (option for option in fields(self) if option.name != "python"):
            value = getattr(self, option.name)
            flag = _SINGULAR_FLAGS.get(option.name, "--" + option.name.replace("_", "-"))
            if isinstance(value, Mapping):
                flags += [f"--dim {name}={size}" for name, size in value.items()]
            elif isinstance(value, tuple):
                items = [",".join(value)] if value and option.name == "outputs" else value
                flags += [f"{flag} {item}" for item in (sorted(items) if option.name == "disable" else items)]
            elif isinstance(value, bool):
                flags += [flag if value else f"--no-{flag[2:]}"] * (value != option.default)
            elif value != option.default:
                flags.append(f"{flag} {Path(value).name if option.name in ('samples', 'tokenizer') else value}")
        return flags

    def _check_values(self) -> None:
        for name, hint in get_type_hints(Options).items():
            literals = [part for part in (hint, *get_args(hint)) if get_origin(part) is Literal]
            choices, value = [choice for part in literals for choice in get_args(part)], getattr(self, name)
            if choices and value not in choices and not (value is None and NoneType in get_args(hint)):
                raise OnnxweldError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        check_budget_limits(self.max_error, self.max_changed)
        for name, size in self.dims.items():
            if not isinstance(size, int) or size < 1:
                raise OnnxweldError(f"--dim {name} must be an integer of at least 1, not {size!r}")

    def _check_combinations(self) -> None:
        is_lossy = self.precision != "fp32" or self.cache != "float"
        for flag, limit in (("--max-error", self.max_error), ("--max-changed", self.max_changed)):
            if limit is not None and not (is_lossy or self.fast):
                raise OnnxweldError(f"{flag} is the budget of a lossy --precision, and none was requested")
        for flag, is_set in (("--fast", self.fast), ("--tune", self.tune), ("--strict", self.strict)):
            if is_set and not self.verify:
                raise OnnxweldError(f"{flag} runs the model, so it cannot be combined with --no-verify")
        if self.fp16_io and self.precision != "fp16":
            raise OnnxweldError("--fp16-io needs --precision fp16")
        if self.cache == "int8" and (self.precision == "fp16" or not (self.verify or self.samples)):
            raise OnnxweldError("--cache int8 is calibrated in fp32: leave out --precision fp16 and --no-verify")
        if self.speculate and self.last_logits:
            raise OnnxweldError("--speculate needs the logits of several tokens, and --last-logits keeps one")
        for flag, is_set in (
            ("--last-logits", self.last_logits),
            ("--speculate", self.speculate),
            ("--genai", self.genai),
        ):
            if self.pool and is_set:
                raise OnnxweldError(f"--pool {self.pool} cannot be combined with {flag}")
        if self.text_columns and not self.samples:
            raise OnnxweldError("--text-column names a column of --samples, which is not set")


def check_budget_limits(max_error: float | None, max_changed: float | None) -> None:
    if max_error is not None and not max_error > 0:
        raise OnnxweldError(f"--max-error must be above 0, not {max_error}")
    if max_changed is not None and not 0 <= max_changed < 1:
        raise OnnxweldError(f"--max-changed is a fraction from 0 to below 1, such as 0.01, not {max_changed}")
