"""The outputs of the original on a set of scenarios, and the differences of other models from them."""

from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.assumptions import MASKED_ROWS_UNREAD, Assumption
from onnxweld.analysis.signature import Features, Signature
from onnxweld.errors import OnnxweldError
from onnxweld.evaluate.verify.difference import compute_relative_error, get_defined_mask
from onnxweld.execute.partitions import Outputs, exceeds_host_memory, run_partitioned
from onnxweld.execute.scenarios import open_session, run_scenario, run_scenarios
from onnxweld.graph.nodes import Array, Feed, get_constant_tensor, get_input, get_op_name, get_producer
from onnxweld.inputs.probes import generate_probes, has_conflicting_axis_sizes
from onnxweld.inputs.samples import Samples
from onnxweld.inputs.synthetic import Case, Scenario, SynthesisError, Synthesizer
from onnxweld.io.load import copy_model
from onnxweld.ops import require_operand
from onnxweld.runtime.session import Session
from onnxweld.runtime.workers import RuntimeFailure

MAX_NOISE = 2e-3  # a scenario on which rounding alone does more cannot tell a right model from a wrong one
_MAX_SAMPLES, _MAX_LARGE_SAMPLES = 8, 3
_LARGE_SAMPLE_SIZE = 20_000  # elements, as in an image or a recording
_NOISE_MARGIN = 4
_FALLBACK_EXTENTS = (None, 64, 224, 256, 512)

type Run = tuple[Scenario, list[Outputs]]


class UnverifiableError(OnnxweldError):
    """The original cannot be run, so there is nothing to compare with."""


@dataclass(frozen=True)
class Difference:
    output: str
    error: float
    scenario: Scenario
    step: int


class Reference:
    """What `model` computes on `samples`, `cases` and probes, with the runtime's own optimizations off."""

    def __init__(
        self,
        model: ir.Model,
        synthesizer: Synthesizer,
        cases: Sequence[Case],
        samples: Samples | None,
        *,
        right_padding: bool,
    ) -> None:
        self.model, self.signature, self.right_padding = model, synthesizer.signature, right_padding
        self.origin = samples and samples.origin  # the description of each sample's scenario
        self.runs: list[Run] = []
        self.noise: dict[str, float] = {}  # by scenario description, once `estimate_noise` has run
        self._is_memory_capped = samples is None
        if exceeds_host_memory(model):
            self._run_partitioned(synthesizer, cases, samples)
        else:
            self._run_in_session(synthesizer, cases, samples)
        if undefined := find_undefined_output(outputs for _, steps in self.runs for outputs in steps):
            raise UnverifiableError(f"the original's output {undefined!r} is NaN on every input")

    def compare(
        self, model: ir.Model, *, lenient: bool, optimize: bool, provider: str = "cpu"
    ) -> Generator[Difference | tuple[Scenario, RuntimeFailure]]:
        """Yield a difference for each output of each run of `model`, or the failure of a scenario."""
        scenarios = [scenario for scenario, _ in self.runs]
        results = run_scenarios(
            model, scenarios, optimize=optimize, provider=provider, limit_memory=self._is_memory_capped
        )
        with closing(results):
            for (scenario, expected), actual in zip(self.runs, results, strict=True):
                if isinstance(actual, RuntimeFailure):
                    yield scenario, actual
                else:
                    yield from compare_runs(
                        scenario, expected, actual, self.signature, lenient=lenient, right_padding=self.right_padding
                    )

    def find_differences(
        self, model: ir.Model, assumptions: Collection[Assumption], *, optimize: bool, provider: str = "cpu"
    ) -> Generator[Difference]:
        """Yield as `compare` does. Raise RuntimeFailure if `model` fails where none of `assumptions` is broken."""
        lenient = self.right_padding or MASKED_ROWS_UNREAD in assumptions
        with closing(self.compare(model, lenient=lenient, optimize=optimize, provider=provider)) as results:
            for result in results:
                if isinstance(result, Difference):
                    yield result
                    continue
                scenario, failure = result
                feed = scenario.feeds[0]
                # The runtime sizes its copies to a device by the names of the inputs' axes.
                is_refused = provider != "cpu" and has_conflicting_axis_sizes(model, feed)
                if not (scenario.is_probe and (is_refused or any(x.is_broken_by(feed) for x in assumptions))):
                    raise RuntimeFailure(f"on {scenario.description}, {failure}")

    def estimate_noise(self, *, lenient: bool) -> list[Scenario]:
        """Measure how far rounding alone moves each scenario, and remove and return those above `MAX_NOISE`.

        The estimate perturbs the last bit of the original's weights. A deep model can magnify that past the usual
        tolerance, to which single rewrites are always held.
        """
        for result in self.compare(_perturb_weights(self.model), lenient=lenient, optimize=False):
            if isinstance(result, Difference):
                description = result.scenario.description
                self.noise[description] = max(self.noise.get(description, 0.0), _NOISE_MARGIN * result.error)
        is_noisy = {description: noise > MAX_NOISE for description, noise in self.noise.items()}
        removed = [scenario for scenario, _ in self.runs if is_noisy.get(scenario.description)]
        self.runs = [run for run in self.runs if not is_noisy.get(run[0].description)]
        return removed

    def get_tolerance(self, difference: Difference, tolerances: Mapping[str, float]) -> float:
        """Return the tolerance of the output of `difference`, or the estimated noise if that is larger."""
        # An offset magnifies rounding in its own scenario alone.
        scenarios = (scenario for scenario, _ in self.runs if not scenario.is_offset or difference.scenario.is_offset)
        noises = (self.noise.get(scenario.description, 0.0) for scenario in scenarios) if self.noise else ()
        return max([tolerances[difference.output], *noises])

    def describe_gaps(self) -> Iterator[str]:
        """Yield a note for each behaviour that the runs leave unchecked."""
        signature, feeds = self.signature, [feed for scenario, _ in self.runs for feed in scenario.feeds]
        if signature.carried and len(feeds) == len(self.runs):
            yield "the original did not take its own cache back, so decoding was not checked"
        masks = (signature.get_token_mask(name, feed) for feed in feeds for name in signature.padding_inputs)
        if signature.padding_inputs and all(mask.all() for mask in masks):
            yield "the original ran on no padded input, so padding was not checked"
        if exceeds_host_memory(self.model):
            yield "the model does not fit in memory, so it ran a few layers at a time"

    def _run_in_session(self, synthesizer: Synthesizer, cases: Sequence[Case], samples: Samples | None) -> None:
        try:
            session = open_session(self.model, optimize=False, limit_memory=self._is_memory_capped)
        except RuntimeFailure as failure:
            raise UnverifiableError(f"the original does not load: {failure}") from None
        with session:
            if samples:
                synthesizer = synthesizer.match_input_scale(samples.feeds[:_MAX_SAMPLES])
                is_small = sum(array.size for array in samples.feeds[0].values()) < _LARGE_SAMPLE_SIZE
                stride = -(-len(samples.feeds) // (_MAX_SAMPLES if is_small else _MAX_LARGE_SAMPLES))
                for feed in samples.feeds[::stride]:
                    self.runs.append(
                        run_sample(session, feed, samples.origin, self.signature, right_padding=self.right_padding)
                    )
            problem = self._run_cases(session, synthesizer, cases)
            if not self.runs:
                raise UnverifiableError(f"{problem}; supply real inputs with --samples FILE.npz, one array per input")
            with suppress(SynthesisError):
                for scenario in generate_probes(synthesizer, right_padding=self.right_padding):
                    with suppress(RuntimeFailure):
                        self.runs.append((replace(scenario, is_probe=True), run_scenario(session, scenario)))

    def _run_partitioned(self, synthesizer: Synthesizer, cases: Sequence[Case], samples: Samples | None) -> None:
        """Run only the cases that any model takes, since one failure ends a partitioned run."""
        try:
            scenarios = [Scenario(samples.origin, samples.feeds[:1])] if samples else []
            scenarios += [synthesizer.make_scenario(case) for case in cases if case.padding not in ("empty", "holes")]
            self.runs = list(zip(scenarios, run_partitioned(self.model, scenarios, optimize=False), strict=True))
        except (RuntimeFailure, SynthesisError) as problem:
            raise UnverifiableError(f"the original does not fit in memory, nor run in stages: {problem}") from None

    def _run_cases(self, session: Session, synthesizer: Synthesizer, cases: Sequence[Case]) -> str:
        """Record the `cases` that the original runs, and return the error of the first that it does not."""
        problems, descriptions = [], set()
        for extent in _FALLBACK_EXTENTS:
            for case in (case for case in cases if case.padding != "empty" or self.signature.padding_inputs):
                # A model that cannot take its own cache back is still checked on the first run.
                resized = replace(case, extent=extent, tokens=extent or case.tokens)
                for variant in (resized, replace(resized, steps=())):
                    try:
                        scenario = synthesizer.make_scenario(variant)
                        if scenario.description not in descriptions:
                            descriptions.add(scenario.description)
                            self.runs.append((scenario, _reject_all_nan(run_scenario(session, scenario))))
                            break
                    except SynthesisError as problem:
                        return str(problem)
                    except RuntimeFailure as failure:
                        problems.append(f"{_describe_synthesized_inputs(synthesizer, scenario)}: {failure}")
            if self.runs:
                break
        return next(iter(problems), "")


def run_sample(session: Session, feed: Feed, origin: str, signature: Signature, *, right_padding: bool) -> Run:
    if right_padding and not all(
        signature.get_token_mask(name, feed)[:, :1].all() for name in signature.padding_inputs
    ):
        raise OnnxweldError(f"{origin} is padded on the left, but the model is for right padding")
    try:
        return Scenario(origin, [feed]), [session.run(feed)]
    except RuntimeFailure as failure:
        raise OnnxweldError(f"the original does not run on {origin}: {failure}") from None


def compare_runs(
    scenario: Scenario,
    expected: Sequence[Outputs],
    actual: Sequence[Outputs],
    signature: Signature,
    *,
    lenient: bool,
    right_padding: bool,
) -> Iterator[Difference]:
    """Yield a difference for each output of each step. If `lenient`, a fully masked query only has to stay finite."""
    for step, (feed, expected_outputs, actual_outputs) in enumerate(zip(scenario.feeds, expected, actual, strict=True)):
        if step:
            feed = feed | {name: expected[step - 1][output] for name, output in scenario.carried.items()}
        is_ragged = not all(signature.get_token_mask(name, feed).all() for name in signature.padding_inputs)
        for name, value in expected_outputs.items():
            if right_padding and step and is_ragged and name in scenario.carried.values():
                continue  # the cache holds each row's real tokens without gaps
            mask, output = None, signature.outputs.get(name)
            if isinstance(value, np.ndarray) and output is not None:
                mask = get_defined_mask(signature, name, value.shape, feed) if lenient else None
                if scenario.nan_row is not None:
                    value = _mask_row(value, output.batch_axis, scenario.nan_row)
            yield Difference(name, compute_relative_error(value, actual_outputs[name], mask), scenario, step)


def find_undefined_output(runs: Iterable[Outputs]) -> str | None:
    """Return an output that holds nothing but NaN in all `runs`, and so would match any model."""
    is_all_nan: dict[str, bool] = {}
    for outputs in runs:
        for name, value in outputs.items():
            if _is_float_array(value) and value.size and is_all_nan.get(name, True):
                is_all_nan[name] = bool(np.isnan(value).all())
    return next((name for name in is_all_nan if is_all_nan[name]), None)


def _is_float_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _mask_row(value: Array, batch_axis: int | None, row: int) -> Array:
    """Return `value` with NaN, which is never compared, in `row`, or everywhere if it has no `batch_axis`."""
    if value.dtype.kind != "f":
        return value
    if batch_axis is None:
        return np.full_like(value, np.nan)
    value = value.copy()
    np.moveaxis(value, batch_axis, 0)[row : row + 1] = np.nan
    return value


def _perturb_weights(original: ir.Model) -> ir.Model:
    """Return a copy of `original` with a random last bit in the fp32 weights of each product."""
    model, random = copy_model(original), np.random.default_rng(0)
    products = (node for node in model.graph.all_nodes() if get_op_name(node) in ("MatMul", "Gemm", "Conv"))
    operands = (require_operand(node, "weights") for node in products)
    for weight in dict.fromkeys(get_input(node) if (node := get_producer(x, "Transpose")) else x for x in operands):
        if (weight_tensor := get_constant_tensor(weight)) is not None and weight_tensor.dtype == ir.DataType.FLOAT:
            perturb = partial(_perturb_last_bit, weight_tensor, random)
            shape = ir.Shape(weight_tensor.shape.numpy())
            weight.const_value = ir.LazyTensor(perturb, weight_tensor.dtype, shape, name=weight.name)
    return model


def _perturb_last_bit(weight_tensor: ir.TensorProtocol, random: np.random.Generator) -> ir.TensorProtocol:
    bits = np.asarray(weight_tensor.numpy()).view(np.int32)
    return ir.tensor((bits ^ random.integers(2, size=bits.shape, dtype=np.int32)).view(np.float32))


def _reject_all_nan(steps: list[Outputs]) -> list[Outputs]:
    floats = list(filter(_is_float_array, steps[0].values()))
    if floats and all(value.size and np.isnan(value).all() for value in floats):
        raise RuntimeFailure("its outputs are all NaN")
    return steps


def _describe_synthesized_inputs(synthesizer: Synthesizer, scenario: Scenario) -> str:
    """Name the inputs of `scenario` whose valid values are unknown, with their shapes."""
    names = [str(value.name) for value, role in synthesizer.roles.items() if role is None or isinstance(role, Features)]
    feed = scenario.feeds[0]
    shapes = ", ".join(f"{name!r} {list(feed[name].shape)}" for name in (names or list(feed))[:4])
    return f"the original does not run on the values synthesized for {shapes or 'it'}"
