"""Applies an `InterfaceSpec` to an original, which then is the reference of every rewrite."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnxweld.analysis.signature import Signature
from onnxweld.config.specs import InterfaceSpec, RewriteSpec
from onnxweld.errors import NoPaddingToSkipError, OnnxweldError
from onnxweld.evaluate.verify.unpadded import UnpaddedOracle
from onnxweld.inputs.samples import Samples
from onnxweld.inputs.synthetic import SynthesisError
from onnxweld.io.load import copy_model
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.driver import Driver
from onnxweld.rewrite.events import PaddingSkipped, filter_events
from onnxweld.runtime.workers import RuntimeFailure
from onnxweld.targets import Target
from onnxweld.tasks.declaration import Declaration
from onnxweld.tasks.task import Task
from onnxweld.transforms.canonicalize.prepare import flatten_model
from onnxweld.transforms.interface import filter_axis_sizes, get_axis_names, select_outputs, set_axis_sizes
from onnxweld.transforms.outputs import transform_outputs
from onnxweld.transforms.prune.rules import SKIP_PADDING_RULE


class NarrowingError(OnnxweldError):
    """The output values cannot be narrowed as requested. The model can still be optimized without that."""


def narrow_signature(model: ir.Model, interface: InterfaceSpec) -> ir.Model:
    """Return `model` with only the outputs, and with the fixed axes, of `interface`."""
    if not interface.dims and not interface.outputs:
        return model
    model = copy_model(model)
    set_axis_sizes(model, filter_axis_sizes(model, interface.dims))
    if interface.outputs:
        select_outputs(model, interface.outputs)
    return model


def narrow_values(model: ir.Model, spec: RewriteSpec, target: Target) -> ir.Model:
    """Return `model` with the steps that pool, cut or zero its outputs appended."""
    if not spec.interface.get_value_flags():
        return model
    flatten_model(model := copy_model(model))
    try:
        transform_outputs(Builder(model, spec, target))
    except NoPaddingToSkipError:
        raise
    except OnnxweldError as error:
        raise NarrowingError(str(error)) from error
    RemoveUnusedNodesPass()(model)
    return model


def choose_interface(
    declaration: Declaration, signature: Signature, spec: RewriteSpec, settings: Collection[str]
) -> tuple[InterfaceSpec, list[str]]:
    """Return the interface of a component, with those of `settings` that `declaration` gives evidence for.

    Also return a hint for each setting that the component's `signature` would allow, but nothing confirms.
    """
    interface, hints = spec.interface, []
    remedy = "give it if that holds, or declare the model's task with --task"
    if "skip_padding" in settings and signature.padding_inputs and not signature.carried and spec.target.name == "cpu":
        if declaration.ignores_padded_outputs:
            interface = replace(interface, skip_padding=True)
        else:
            hints.append(f"--fast left out --skip-padding, as nothing shows that padded positions are unread: {remedy}")
    is_open = not (interface.speculate or interface.pool or interface.last_logits or declaration.task.is_autoregressive)
    if "last_logits" in settings and signature.carried and is_open:
        if declaration.predicts_next_token:
            interface = replace(interface, last_logits=True)
        else:
            hints.append(f"--fast left out --last-logits, as nothing shows that only the last token is read: {remedy}")
    return interface, hints


def find_image_dims(task: Task, samples: Samples | None) -> dict[str, int]:
    """Return the axes of the one image input, with the size that the model's own processor gives every image."""
    config = task.assets.image_config
    size = (
        config.get("crop_size")
        if config.get("do_center_crop")
        else config.get("do_resize", True) and config.get("size")
    )
    images = [value for value in task.entry.graph.inputs if value.shape and len(value.shape) == 4]
    if len(images) != 1 or not isinstance(size, dict) or size.keys() != {"height", "width"} or config.get("do_pad"):
        return {}
    [image], sides = images, (size["height"], size["width"])
    if samples and any(feed[str(image.name)].shape[2:] != sides for feed in samples.feeds):
        return {}
    names = (str(axis) for axis in list(image.shape or ())[2:])
    dims = {name: side for name, side in zip(names, sides, strict=True) if name in get_axis_names(task.entry)}
    return dims if len(dims) == 2 else {}


def require_skipped_padding(driver: Driver) -> None:
    """Raise `NoPaddingToSkipError` if `--skip-padding` was requested and `driver` skipped none."""
    spec = driver.builder.spec
    is_requested = spec.interface.skip_padding and SKIP_PADDING_RULE not in spec.disabled_rules
    if is_requested and not filter_events(driver.events, PaddingSkipped):
        reason = next(_describe_skipping_failures(driver), "it is too old to be rewritten")
        raise NoPaddingToSkipError(f"--skip-padding can skip nothing in this model: {reason}")


def check_narrowed_values(task: Task, interface: InterfaceSpec, model: ir.Model, provider: str) -> None:
    """Check the narrowed `model` against the original in `task`, which runs each row without its padding."""
    flags, outputs = interface.get_value_flags(), task.signature.outputs.values()
    if flags in ([], ["--normalize"]) or all(output.token_axis is None for output in outputs):
        return
    try:
        UnpaddedOracle(task.entry, task.synthesizer, interface).check_model(model, provider)
    except (RuntimeFailure, SynthesisError) as error:
        raise NarrowingError(f"{' and '.join(flags)} cannot be checked against unpadded rows: {error}") from error
    except OnnxweldError as error:
        raise NarrowingError(str(error)) from error


def _describe_skipping_failures(driver: Driver) -> Iterator[str]:
    yield from (f"its check found that {x}" for site, x in driver.failures.items() if site.rule == SKIP_PADDING_RULE)
    if any(site.rule == SKIP_PADDING_RULE for site in driver.unchecked_sites):
        yield "it cannot be checked, since the model cannot be run"
    for site, refusal in driver.refusals.items():
        if site.rule == SKIP_PADDING_RULE:
            yield f"expected {refusal.expected}, found {refusal.actual}"
