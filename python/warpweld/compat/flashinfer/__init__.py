"""FlashInfer 0.7.8's norms, activation, quantizers and fused all-reduce, on warpweld's kernels.

The names of `flashinfer.comm` are both here and in the module `comm`.
"""

from . import comm
from ._kernels import (
    SfLayout,
    fp4_quantize,
    fused_add_rmsnorm,
    gemma_rmsnorm,
    mxfp8_quantize,
    rmsnorm,
    silu_and_mul,
)
from .comm import (
    AllReduceFusionPattern,
    AllReduceFusionWorkspace,
    QuantizationSFLayout,
    allreduce_fusion,
    create_allreduce_fusion_workspace,
)

__all__ = [
    "AllReduceFusionPattern",
    "AllReduceFusionWorkspace",
    "QuantizationSFLayout",
    "SfLayout",
    "allreduce_fusion",
    "comm",
    "create_allreduce_fusion_workspace",
    "fp4_quantize",
    "fused_add_rmsnorm",
    "gemma_rmsnorm",
    "mxfp8_quantize",
    "rmsnorm",
    "silu_and_mul",
]
