"""The first step of the pipeline: from a bundle to a verified model that no precision has been chosen for."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from onnxweld.assets.pooling import resolve_pooling
from onnxweld.config.specs import RewriteSpec
from onnxweld.errors import NoPaddingToSkipError, OnnxweldError
from onnxweld.inputs.builtin import load_builtin_samples
from onnxweld.inputs.sample_files import load_samples
from onnxweld.inputs.samples import Samples
from onnxweld.inputs.synthetic import SynthesisError, make_synthetic_samples
from onnxweld.pipeline.component import PreparedComponent, prepare_component
from onnxweld.pipeline.narrowing import NarrowingError, choose_interface, find_image_dims, narrow_signature
from onnxweld.pipeline.specs import PrepareSpec
from onnxweld.runtime.workers import RuntimeFailure
from onnxweld.sources.bundle import ModelBundle
from onnxweld.tasks.declaration import Declaration, get_task_name
from onnxweld.tasks.discovery import find_tasks, make_separate_tasks
from onnxweld.tasks.single_model import SingleModelTask
from onnxweld.tasks.task import Task
from onnxweld.transforms.interface import filter_axis_sizes, get_axis_names, validate_axis_names


@dataclass(frozen=True)
class PreparedTask:
    declaration: Declaration  # its task is the reference: the originals, with their narrowed interfaces
    components: Mapping[str, PreparedComponent]
    user_samples: Samples | None
    check_samples: Samples | None  # what a task of several components was verified on

    @cached_property
    def samples(self) -> Samples:
        """The user's samples, or else the built-in ones."""
        task = self.declaration.task
        return self.user_samples or load_builtin_samples(task.entry, task.synthesizer, task.assets)


@dataclass(frozen=True)
class PreparedModel:
    """Verified components, from which any number of variants can be built. Building one changes nothing here."""

    bundle: ModelBundle
    spec: PrepareSpec
    tasks: tuple[PreparedTask, ...]


def prepare_model(bundle: ModelBundle, spec: PrepareSpec) -> PreparedModel:
    interface = resolve_pooling(spec.rewrite.interface, bundle.assets)
    spec = replace(spec, rewrite=replace(spec.rewrite, interface=interface))
    if interface.outputs and len(bundle.component_names) > 1:
        raise OnnxweldError("--outputs is for one model, and this one has several parts; name one of their files")
    validate_axis_names(
        interface.dims, dict.fromkeys(name for model in bundle.models.values() for name in get_axis_names(model))
    )
    models = {name: narrow_signature(model, interface) for name, model in bundle.models.items()}
    tasks = tuple(
        prepared for task in find_tasks(models, bundle.assets) for prepared in _prepare_task(task, bundle, spec)
    )
    refusals = [component.idle_options for task in tasks for component in task.components.values()]
    if all(refusals):
        raise NoPaddingToSkipError(refusals[-1][0])
    return PreparedModel(bundle, spec, tasks)


def _prepare_task(task: Task, bundle: ModelBundle, spec: PrepareSpec) -> Iterator[PreparedTask]:
    """Yield `task` prepared or, if no inputs can be made on which it runs, each of its components as a task."""
    samples = None
    if spec.samples.path:
        samples = load_samples(
            spec.samples, task.entry, task.synthesizer.signature, task.assets, load_all=spec.reads_every_sample
        )
    if "dims" in spec.automatic_settings and len(task.models) == 1 and (dims := find_image_dims(task, samples)):
        interface = replace(spec.rewrite.interface, dims=dims)
        spec = replace(spec, rewrite=replace(spec.rewrite, interface=interface))
        task = SingleModelTask(task.entry_name, narrow_signature(task.entry, interface), task.assets)
    specs = {name: task.get_component_spec(name, spec.rewrite) for name in task.models}
    check_samples, samples_by_component = _collect_component_samples(task, samples, spec)
    declaration = Declaration(task, get_task_name(bundle.spec.task, bundle.assets))
    components = {}
    for single in [task] if len(task.models) == 1 else make_separate_tasks(task.models, task.assets):
        name = single.entry_name
        interface = replace(
            specs[name].interface, dims=filter_axis_sizes(bundle.models[name], specs[name].interface.dims)
        )
        components[name] = component = _prepare_with_fallback(
            single,
            declaration,
            replace(specs[name], interface=interface),
            samples_by_component.get(name),
            spec,
            has_siblings=len(bundle.component_names) > 1,
        )
        if not samples_by_component:
            yield PreparedTask(replace(declaration, task=component.reference), {name: component}, None, None)
    if samples_by_component:
        reference = next(iter(components.values())).reference if len(components) == 1 else task
        yield PreparedTask(replace(declaration, task=reference), components, samples, check_samples)


def _collect_component_samples(
    task: Task, samples: Samples | None, spec: PrepareSpec
) -> tuple[Samples | None, Mapping[str, Samples | None]]:
    """Return the samples that `task` is verified on, and the feeds that they give each component.

    The feeds are empty if the components are connected, and run on nothing that can be made without `samples`.
    """
    if len(task.models) == 1 or not (samples or spec.verify):
        return None, task.collect_component_samples(samples)
    if samples:
        try:
            return samples, task.collect_component_samples(samples)
        except RuntimeFailure as failure:
            raise OnnxweldError(f"the encoder and decoder do not run on {samples.origin}: {failure}") from failure
    with suppress(RuntimeFailure, SynthesisError):
        samples = make_synthetic_samples(task.synthesizer)
        return samples, task.collect_component_samples(samples)
    return None, {}


def _prepare_with_fallback(
    original: Task,
    declaration: Declaration,
    rewrite_spec: RewriteSpec,
    samples: Samples | None,
    spec: PrepareSpec,
    *,
    has_siblings: bool,
) -> PreparedComponent:
    """Prepare a component with its automatic narrowing, and without that or `--skip-padding` if they cannot apply."""
    interface, hints = rewrite_spec.interface, list[str]()
    if spec.automatic_settings:
        interface, hints = choose_interface(declaration, original.signature, rewrite_spec, spec.automatic_settings)
    if interface != rewrite_spec.interface:
        try:
            return prepare_component(original, replace(rewrite_spec, interface=interface), samples, spec)
        except (NarrowingError, NoPaddingToSkipError) as error:
            flags = sorted({*interface.get_flags()} - {*rewrite_spec.interface.get_flags()})
            hints.append(f"--fast did without {' '.join(flags)}: {error}")
    try:
        return replace(prepare_component(original, rewrite_spec, samples, spec), hints=tuple(hints))
    except NoPaddingToSkipError as error:
        if not has_siblings:  # one of those may gain from it
            raise
        rewrite_spec = replace(rewrite_spec, interface=replace(rewrite_spec.interface, skip_padding=False))
        return replace(prepare_component(original, rewrite_spec, samples, spec), idle_options=(str(error),))
