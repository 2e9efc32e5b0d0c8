"""Kernel features that only some providers or releases support."""

from enum import StrEnum


class Feature(StrEnum):
    GQA_BIAS = "GroupQueryAttention with a bias"
    GQA_WINDOW = "GroupQueryAttention with a window"
    GQA_SOFTCAP = "GroupQueryAttention with a softcap"
    GQA_SINK = "GroupQueryAttention with sinks"
    GQA_CHUNKS = "GroupQueryAttention with query_seqlens"
    GQA_CAUSAL_ATTRIBUTE = "GroupQueryAttention with a causal attribute"
    GQA_NOT_CAUSAL = "GroupQueryAttention with causal=0"
    GQA_NO_CACHE = "GroupQueryAttention without a cache"
    INT8_CACHE = "GroupQueryAttention with an 8-bit cache"
    WINDOWED_CACHE = "GroupQueryAttention with a cache that keeps only its window"
    KEY_MASK = "attention with a key mask"
    KEY_MASK_WITH_PAST = "attention with a key mask and a past"
    CAUSAL = "attention with unidirectional=1"
    QATTENTION_PAST = "QAttention with a past"
    STANDARD_SOFTCAP = "Attention with a softcap"
    STANDARD_PAST = "Attention with a past"
    NBITS_8 = "MatMulNBits with 8 bits"
    DEFAULT_ZERO_POINT = "MatMulNBits with 8 bits and no zero points"
    FP16_FUSED_NORM = "a skip norm or an embedding norm in fp16"
    GATHER_ODD_BLOCK_COUNT = "GatherBlockQuantized with zero points for an odd number of 4-bit blocks"
    # These are emitted only where they are known to be faster. They are never required of an input model that uses
    # them.
    FAST_STANDARD_ATTENTION = "the standard Attention, where it is faster than the contrib kernels"
    GQA_ROTARY = "GroupQueryAttention that rotates each token by its cache position"
    LONG_SEQUENCE_BRANCH = "an If between the forms of attention for short and for long inputs"
    READ_ONLY_CACHE = "GroupQueryAttention over a cache that it does not extend"
    SCALE_PER_ROW = "QuantizeLinear in blocks, and MatMulIntegerToFloat with a scale for each row"
    INTEGER_CONVOLUTION = "convolutions in int8, as QLinearConv with QLinearAdd or as products with windows"
    BLOCKED_CONVOLUTION = "1-D convolutions in the forms that reach the CPU's blocked kernels"
    INSTANCE_NORM = "InstanceNormalization with a gain and a shift that are computed"
    # These depend on shapes, which `get_used_features` does not inspect. They do not vary between releases.
    BROADCAST_BIAS = "attention with a bias that is broadcast over the batch or heads"
    UNALIGNED_BIAS = "MultiHeadAttention with a bias over any number of keys"
    RANK_4_KEYS = "MultiHeadAttention with keys of rank 4"
    PARTIAL_ROTARY = "RotaryEmbedding of part of a head"
    BROADCAST_SKIP = "a skip norm with a skip that is broadcast over the batch"
