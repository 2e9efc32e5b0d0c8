"""The inputs that every step of quantization shares."""

from collections.abc import Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from onnxweld.analysis.signature import Ids, Memory, Signature
from onnxweld.config.specs import PrecisionSpec, RewriteSpec
from onnxweld.execute.partitions import exceeds_host_memory
from onnxweld.graph.nodes import get_inputs, get_op_name
from onnxweld.quantize.exact import find_exact_nodes
from onnxweld.quantize.layers import ConvWeight, LayerGroup, WeightMatrix
from onnxweld.quantize.observers import Observer
from onnxweld.quantize.weighted import WeightConsumer, find_layers
from onnxweld.rewrite.builder import Builder
from onnxweld.targets import Target
from onnxweld.tasks.task import Runner, Task
from onnxweld.transforms.schedule.rewriter import Snapshot


@dataclass(frozen=True)
class QuantContext:
    """The floating-point graph of one component, and the task by which its quantized copies are measured."""

    snapshot: Snapshot
    signature: Signature  # of the component
    reference: Task  # with the original components
    task: Task  # with the components that were built before this one
    precision: PrecisionSpec
    tune: bool = False
    provider: str = "cpu"  # on which candidates are measured and timed
    takes_batches: bool = False

    @property
    def model(self) -> ir.Model:
        return self.snapshot.model

    @property
    def spec(self) -> RewriteSpec:
        return self.snapshot.driver.builder.spec

    @property
    def target(self) -> Target:
        return self.snapshot.driver.builder.target

    @cached_property
    def layers(self) -> dict[WeightMatrix, list[WeightConsumer]]:
        return find_layers(self.model)

    @cached_property
    def groups(self) -> list[LayerGroup]:
        """The layers grouped by their inputs. A group takes one scheme, so that its input is quantized once."""
        groups: dict[Hashable, list[WeightMatrix]] = {}
        for layer in self.layers:
            groups.setdefault(self.get_input_observers(layer) or layer, []).append(layer)
        return [tuple(layers) for layers in groups.values()]

    def get_input_observers(self, layer: WeightMatrix) -> tuple[Observer, ...]:
        """Return the observers of the activations that `layer` multiplies."""
        watches = filter(None, (reader.operator.create_observer(reader.node) for reader in self.layers[layer]))
        return tuple(sorted(set(watches), key=repr))

    @cached_property
    def is_large(self) -> bool:
        """Whether `model` exceeds host memory.

        If so, calibration skips the GPTQ Hessians, does not cache quantized weights, and uses 1/16 of the tokens.
        """
        return not self.task.is_autoregressive and exceeds_host_memory(self.model)

    @cached_property
    def has_convolutions(self) -> bool:
        return any(isinstance(layer, ConvWeight) for layer in self.layers)

    @cached_property
    def exact_nodes(self) -> set[ir.Node]:
        """The nodes that must not be quantized. Empty if that would be every layer, so that the budget decides."""
        nodes = find_exact_nodes(self.model, self.signature)
        return set() if all(readers[0].node in nodes for readers in self.layers.values()) else nodes

    @cached_property
    def exact_layers(self) -> set[WeightMatrix]:
        return {layer for layer, readers in self.layers.items() if any(x.node in self.exact_nodes for x in readers)}

    @cached_property
    def decode_layers(self) -> set[WeightMatrix]:
        """The layers of an encoder's decoder that process its own tokens, of which each step has one."""
        signature = self.signature
        if not signature.carried or not signature.get_inputs_by_role(Memory) or self.precision.activations != "token":
            return set()
        reached = {value for value in self.model.graph.inputs if value.name in signature.get_inputs_by_role(Ids)}
        for node in self.model.graph.all_nodes():
            if get_op_name(node) != "Shape" and not reached.isdisjoint(get_inputs(node)):
                reached.update(node.outputs)
        return {layer for layer, readers in self.layers.items() if any(x.activation in reached for x in readers)}

    def create_builder(self) -> Builder:
        """Return a builder for a copy of `model`, which shares its weights."""
        return Builder(self.model.clone(), self.spec, self.target)

    def lower(self, model: ir.Model) -> ir.Model:
        """Lower `model`, an edited copy of this context's, in place."""
        return self.snapshot.finish(model).builder.model

    def open_candidate(self, model: ir.Model) -> AbstractContextManager[Runner]:
        return self.task.with_candidate(model).open(self.provider)
