"""The fused all-reduce of `flashinfer.comm`."""

from ._fusion import AllReduceFusionPattern, QuantizationSFLayout, allreduce_fusion
from ._workspace import AllReduceFusionWorkspace, create_allreduce_fusion_workspace

__all__ = [
    "AllReduceFusionPattern",
    "AllReduceFusionWorkspace",
    "QuantizationSFLayout",
    "allreduce_fusion",
    "create_allreduce_fusion_workspace",
]
