"""Quantizes an embedding lookup to GatherBlockQuantized."""

import onnx_ir as ir

from onnxweld.graph.nodes import get_attribute, get_constant_tensor, get_input, get_op_name
from onnxweld.ops import QUANTIZED_GATHER, Feature, require_operand
from onnxweld.quantize.candidate import QuantizationCandidate
from onnxweld.quantize.layers import WeightMatrix, match_weight_matrix
from onnxweld.quantize.schemes import PER_BLOCK, Fallbacks, Scheme, align_zero_point_packing
from onnxweld.quantize.weighted.storage import WeightStorage
from onnxweld.targets import Target


class EmbeddingOperator:
    """The `WeightedOperator` for a Gather of rows from a constant matrix."""

    def match_layer(self, node: ir.Node) -> WeightMatrix | None:
        is_lookup = (
            get_op_name(node) == "Gather"
            and get_attribute(node, "axis", 0) == 0
            and get_constant_tensor(get_input(node))
        )
        return match_weight_matrix(get_input(node), is_transposed=True) if is_lookup else None

    def get_activation(self, node: ir.Node) -> None:
        return None

    def create_observer(self, node: ir.Node) -> None:
        return None

    def adapt_schemes(self, fallbacks: Fallbacks, layer: WeightMatrix, target: Target) -> Fallbacks:
        if target.supports_kernel(QUANTIZED_GATHER, layer.weight_tensor.dtype) and not target.has_capability(
            Feature.GATHER_ODD_BLOCK_COUNT
        ):
            return align_zero_point_packing(fallbacks, layer.in_features)
        return fallbacks

    def supports_scheme(self, scheme: Scheme, layer: WeightMatrix, target: Target) -> bool:
        return not scheme.is_fp16 and target.supports_kernel(QUANTIZED_GATHER, layer.weight_tensor.dtype)

    def emit_quantized(
        self, node: ir.Node, layer: WeightMatrix, candidate: QuantizationCandidate, storage: WeightStorage
    ) -> ir.Value:
        """Emit the lookup. It shares the codes of a tied head only if that is block-wise, the layout that it needs."""
        builder, indices, dtype = storage.builder, require_operand(node, "indices"), layer.weight_tensor.dtype
        candidate = candidate if candidate.scheme.is_blockwise else QuantizationCandidate((layer,), PER_BLOCK)
        bits, block_size = candidate.scheme.bits, candidate.scheme.get_block_size(layer.in_features)
        # CUDA's kernel has been reported to use 0 as the default zero point.
        codes, *quant_params = storage.create_blockwise_initializers(
            layer, candidate, dtype, has_default_zero_point=False
        )
        table = builder.op("Reshape", codes, [layer.out_features, -1])
        embeddings = builder.op(QUANTIZED_GATHER, table, indices, *quant_params, bits=bits, block_size=block_size)
        if layer.in_features % block_size:
            embeddings = builder.op("Slice", embeddings, [0], [layer.in_features], [-1])
        smoothing = candidate.preconditioner.smoothing
        return embeddings if smoothing is None else storage.emit_smoothing(embeddings, smoothing, dtype)
