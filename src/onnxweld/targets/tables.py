"""The kernels and features that each target supports.

One that a table omits falls back to the CPU, fails, or returns wrong values on that target.
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxweld.graph.nodes import F16, F32
from onnxweld.ops import (
    ACTIVATION_OPS,
    CAUSAL_CONV,
    DYNAMIC_MATMUL,
    EMBED_NORM,
    GQA,
    HEAD_NORM,
    INTEGER_ADD,
    LAYER_NORM,
    LINEAR_ATTENTION,
    MATMUL_INTEGER_TO_FLOAT,
    MATMUL_NBITS,
    MHA,
    MOE,
    PACKED_MHA,
    PROJECTING_ATTENTION,
    QATTENTION,
    QMOE,
    QUANTIZED_GATHER,
    RMS_NORM,
    ROTARY,
    SIMPLIFIED_NORM,
    SKIP_NORM_OPS,
    STANDARD_ATTENTION,
    STANDARD_ROTARY,
    Feature,
)

Version = tuple[int, int]

MIN_RUNTIME_VERSION = (1, 21)  # earlier CPU attention kernels misread a bias that is broadcast over heads
# The highest opset and IR version that a release loads, keyed by the release that raised them. Tested on each.
FORMAT_LIMITS = {(1, 21): (22, 10), (1, 23): (23, 11), (1, 24): (25, 13), (1, 25): (26, 13), (1, 32): (28, 14)}
_UNFIXED = (sys.maxsize, 0)
_RANDOM_OPS = ("Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_OPTIONAL_OPS = ("Optional", "OptionalGetElement", "OptionalHasElement")
# Standard operators that have no kernel in an opset that the runtime loads, as (operator, first such opset, release
# that adds the kernel). Taken from each release's kernel list, and from running QuantizeLinear.
KERNEL_GAPS: tuple[tuple[str, int, Version], ...] = (
    *((name, 22, _UNFIXED) for name in (*_RANDOM_OPS, "GlobalLpPool", "MaxRoiPool", "RoiAlign")),
    ("LpNormalization", 22, (1, 25)),
    ("QuantizeLinear", 23, (1, 24)),
    *((name, 28, _UNFIXED) for name in (*_OPTIONAL_OPS, "QuantizeLinear", "DequantizeLinear")),
)


@dataclass(frozen=True)
class KernelSupport:
    """The conditions under which a target supports one kernel or kernel feature."""

    evidence: str  # "ran ..." or "read ...", with paths and commits of microsoft/onnxruntime
    dtypes: frozenset[ir.DataType] = frozenset({F32, F16})
    min_runtime_version: Version = MIN_RUNTIME_VERSION  # the first release with this support
    min_opset: int = 1
    is_slow: bool = False  # the feature disables the kernel's fast paths


Capabilities = Mapping[str, KernelSupport]


def _map_support(support: KernelSupport, *names: str) -> dict[str, KernelSupport]:
    return dict.fromkeys(names, support)


_COMMON_KERNELS = (MHA, ROTARY, MATMUL_NBITS, LAYER_NORM, SIMPLIFIED_NORM, *SKIP_NORM_OPS, *ACTIVATION_OPS)
_BROADCAST_FEATURES = (Feature.BROADCAST_BIAS, Feature.RANK_4_KEYS, Feature.PARTIAL_ROTARY, Feature.BROADCAST_SKIP)
_INTEGER_KERNELS = (MATMUL_INTEGER_TO_FLOAT, DYNAMIC_MATMUL, QATTENTION)

# Where the CPU has no fp16 kernel the runtime casts around the fp32 one, which is still faster than no fusion.
_CPU_TESTED = KernelSupport("ran on the CPU, in 1.32 and in the releases from 1.21 to 1.30")
_CPU_CAPABILITIES: Capabilities = {
    **_map_support(_CPU_TESTED, *_COMMON_KERNELS, *_BROADCAST_FEATURES, GQA, PROJECTING_ATTENTION, EMBED_NORM),
    **_map_support(_CPU_TESTED, Feature.KEY_MASK, Feature.KEY_MASK_WITH_PAST, Feature.CAUSAL, Feature.GQA_SOFTCAP),
    **_map_support(replace(_CPU_TESTED, dtypes=frozenset({F32})), *_INTEGER_KERNELS, Feature.QATTENTION_PAST),
    **_map_support(
        replace(_CPU_TESTED, min_runtime_version=(1, 23)), QUANTIZED_GATHER, Feature.NBITS_8, Feature.DEFAULT_ZERO_POINT
    ),
    Feature.UNALIGNED_BIAS: _CPU_TESTED,
    Feature.LONG_SEQUENCE_BRANCH: KernelSupport("ran on the CPU, in 1.21, 1.23, 1.25 and 1.32"),
    **_map_support(
        KernelSupport("ran on the CPU, in 1.23, 1.25 and 1.32, and the exact forms in 1.21", frozenset({F32})),
        INTEGER_ADD,
        Feature.INTEGER_CONVOLUTION,
        Feature.BLOCKED_CONVOLUTION,
        Feature.INSTANCE_NORM,
    ),
    Feature.FP16_FUSED_NORM: replace(
        _CPU_TESTED, min_runtime_version=(1, 27)
    ),  # as on CUDA, since a model for this target may run there
    **_map_support(
        KernelSupport("ran on the CPU, in 1.24 to 1.32", min_runtime_version=(1, 24)),
        Feature.FAST_STANDARD_ATTENTION,
        Feature.SCALE_PER_ROW,
    ),
    **_map_support(
        KernelSupport("ran on the CPU, in 1.32", frozenset({F32}), min_runtime_version=(1, 32)),
        MOE,
        Feature.READ_ONLY_CACHE,
        HEAD_NORM,
        QMOE,
        CAUSAL_CONV,
        LINEAR_ATTENTION,
        Feature.GQA_SINK,
        Feature.INT8_CACHE,
        Feature.WINDOWED_CACHE,
    ),
    Feature.GQA_BIAS: replace(_CPU_TESTED, min_runtime_version=(1, 22)),
    Feature.GQA_WINDOW: replace(
        _CPU_TESTED, min_runtime_version=(1, 24)
    ),  # earlier releases accept it and return different values
    Feature.STANDARD_SOFTCAP: replace(_CPU_TESTED, min_runtime_version=(1, 27)),  # earlier releases also cap the mask
    Feature.GQA_NO_CACHE: replace(_CPU_TESTED, min_runtime_version=(1, 27)),
    Feature.GATHER_ODD_BLOCK_COUNT: replace(
        _CPU_TESTED, min_runtime_version=(1, 27)
    ),  # earlier releases read the zero points of other rows
    **_map_support(
        replace(_CPU_TESTED, min_runtime_version=(1, 30)), Feature.GQA_CAUSAL_ATTRIBUTE, Feature.GQA_NOT_CAUSAL
    ),
    **_map_support(replace(_CPU_TESTED, min_runtime_version=(1, 32)), Feature.GQA_CHUNKS, Feature.GQA_ROTARY),
}

_STANDARD_TESTED = KernelSupport("ran on the CPU and on OpenVINO 2026.5")
_ONNX_CAPABILITIES: Capabilities = {
    LAYER_NORM: replace(_STANDARD_TESTED, min_opset=17),
    "Gelu": replace(_STANDARD_TESTED, min_opset=20),
    **_map_support(
        replace(_STANDARD_TESTED, min_opset=23, min_runtime_version=(1, 23)),
        STANDARD_ATTENTION,
        RMS_NORM,
        STANDARD_ROTARY,
    ),
    Feature.STANDARD_PAST: replace(
        _STANDARD_TESTED, min_opset=23, min_runtime_version=(1, 24)
    ),  # 1.23 fails on a computed, empty past
    Feature.STANDARD_SOFTCAP: replace(
        _STANDARD_TESTED, min_opset=23, min_runtime_version=(1, 27)
    ),  # earlier releases also cap the mask
    **_map_support(_STANDARD_TESTED, Feature.BROADCAST_BIAS, Feature.PARTIAL_ROTARY),
}

# The WebGPU provider fails on a key mask, causal=0, Feature.ODD_LOOKUP and query_seqlens, and ignores a softcap.
_WEBGPU_TESTED = KernelSupport(
    "ran with onnxruntime-ep-webgpu 0.5 and 0.6 on Mesa's lavapipe", min_runtime_version=(1, 24)
)
_WEBGPU_CAPABILITIES: Capabilities = {
    **_map_support(_WEBGPU_TESTED, *_COMMON_KERNELS, *_BROADCAST_FEATURES, GQA, QUANTIZED_GATHER),
    **_map_support(_WEBGPU_TESTED, Feature.CAUSAL, Feature.GQA_BIAS, Feature.GQA_WINDOW, Feature.NBITS_8),
    **_map_support(_WEBGPU_TESTED, Feature.DEFAULT_ZERO_POINT, Feature.UNALIGNED_BIAS, Feature.FP16_FUSED_NORM),
    Feature.GQA_NO_CACHE: replace(_WEBGPU_TESTED, min_runtime_version=(1, 27)),
    Feature.GQA_CAUSAL_ATTRIBUTE: replace(_WEBGPU_TESTED, min_runtime_version=(1, 30)),
}

# The standard operators that need no CPU fallback during graph capture, by data type. Tested as `_WEBGPU_TESTED`.
_OPS_FOR_ALL_TYPES = "Cast Expand Gather Reshape Unsqueeze Where"
_OPS_FOR_INT64 = f"""{_OPS_FOR_ALL_TYPES} Add Clip Concat Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mul
    ReduceSum Sub Tile"""
_OPS_FOR_INT32 = (
    f"{_OPS_FOR_INT64} ArgMax CumSum Flatten GatherND Identity Pow ReduceMax ReduceMin Split Squeeze Transpose"
)
_OPS_FOR_FLOATS = f"""{_OPS_FOR_INT32} Abs Cos Erf Exp GatherElements Gelu Gemm MatMul Neg Reciprocal ReduceMean
    Relu Sigmoid Sin Slice Softmax Sqrt Tanh"""
CAPTURABLE_OPS = {
    ir.DataType.BOOL: frozenset(f"{_OPS_FOR_ALL_TYPES} And Flatten Not".split()),
    ir.DataType.INT64: frozenset(_OPS_FOR_INT64.split()),
    ir.DataType.INT32: frozenset(_OPS_FOR_INT32.split()),
    **dict.fromkeys((F32, F16), frozenset(_OPS_FOR_FLOATS.split())),
}

# On DirectML, MultiHeadAttention ignores `unidirectional` and does not broadcast its bias. GroupQueryAttention never
# reads the past, so it is correct only if past and present share a buffer. QAttention shapes its mask as
# [queries, queries] regardless of the past length. MatMulNBits has no default zero point (DmlOperatorMatMulNBits.cpp
# at 042127f).
_DML_KERNELS = KernelSupport("read docs/OperatorKernels.md at 008eeb9")
_DML_CAPABILITIES: Capabilities = {
    **_map_support(_DML_KERNELS, *_COMMON_KERNELS, MATMUL_INTEGER_TO_FLOAT, QATTENTION),
    DYNAMIC_MATMUL: replace(_DML_KERNELS, dtypes=frozenset({F32})),
    **_map_support(KernelSupport("read the operators' schemas"), Feature.UNALIGNED_BIAS, Feature.FP16_FUSED_NORM),
    SIMPLIFIED_NORM: KernelSupport("read DmlOperatorLayerNormalization.cpp"),
    Feature.KEY_MASK: KernelSupport(
        "read DmlOperatorMultiHeadAttention.cpp at 04a67a6 and DmlOperatorQAttention.cpp at 1bf5875"
    ),
    Feature.NBITS_8: KernelSupport(
        "read DmlOperatorMatMulNBits.cpp at 042127f", min_runtime_version=(1, 23)
    ),  # as on the CPU
}

# An untested entry takes the minimum version of the CPU's entry, or else the version of the source that was read.
# CUDA's memory-efficient attention needs aligned bias rows, but contrib_ops/cuda/bert/multihead_attention.cc checks
# the query count instead. There and in attention.cc, only that kernel accepts a mask of 3 * batch + 2 entries, and it
# is not selected for short fp32 inputs, so that mask format is never emitted.
_CUDA_KERNELS = KernelSupport("read docs/OperatorKernels.md at 008eeb9")
_CUDA_SCHEMAS = KernelSupport("read the operators' schemas, which name no exception for CUDA")
_CUDA_ATTENTION = KernelSupport("read contrib_ops/cuda/bert/multihead_attention.cc at 008eeb9")
_CUDA_BINARY = KernelSupport("read the messages in the provider's library of 1.32", min_runtime_version=(1, 32))
_CUDA_CAPABILITIES: Capabilities = {
    **_map_support(_CUDA_KERNELS, *_COMMON_KERNELS, PACKED_MHA, PROJECTING_ATTENTION, EMBED_NORM),
    **_map_support(_CUDA_SCHEMAS, Feature.PARTIAL_ROTARY, Feature.BROADCAST_SKIP, Feature.GQA_SOFTCAP),
    GQA: replace(_CUDA_KERNELS, dtypes=frozenset({F16})),
    **_map_support(_CUDA_ATTENTION, Feature.CAUSAL, Feature.BROADCAST_BIAS, Feature.RANK_4_KEYS),
    **_map_support(replace(_CUDA_ATTENTION, is_slow=True), Feature.KEY_MASK, Feature.KEY_MASK_WITH_PAST),
    Feature.GQA_WINDOW: replace(_CUDA_SCHEMAS, min_runtime_version=(1, 24)),
    Feature.GQA_BIAS: KernelSupport("read pull request 29525", min_runtime_version=(1, 32), is_slow=True),
    **_map_support(replace(_CUDA_BINARY, min_runtime_version=(1, 23)), Feature.NBITS_8, Feature.DEFAULT_ZERO_POINT),
    # Earlier releases accumulate the squares in fp16, and return zeros for large inputs.
    Feature.FP16_FUSED_NORM: KernelSupport(
        "read pull request 28682, on contrib_ops/cuda/bert/skip_layer_norm_impl.cu", min_runtime_version=(1, 27)
    ),
    **_map_support(
        _CUDA_BINARY, Feature.GQA_CHUNKS, Feature.GQA_CAUSAL_ATTRIBUTE, Feature.GQA_NOT_CAUSAL, QUANTIZED_GATHER
    ),
}

MAX_RUNTIME_VERSIONS = {"dml": (1, 24)}  # the last release of onnxruntime-directml
# In higher opsets, standard operators fall back to the CPU: Cos and Sin on WebGPU (tested), and even Transpose on
# DirectML (docs/OperatorKernels.md at 008eeb9).
MAX_OPSETS = {"dml": 21, "webgpu": 21}

CAPABILITY_TABLES = {
    "cpu": _CPU_CAPABILITIES,
    "cuda": _CUDA_CAPABILITIES,
    "dml": _DML_CAPABILITIES,
    "onnx": _ONNX_CAPABILITIES,
    "webgpu": _WEBGPU_CAPABILITIES,
}
