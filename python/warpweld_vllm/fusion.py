"""Runs the all-reduces that vLLM's `AllReduceFusionPass` has fused with a norm.

The pass bypasses the communicator, and has no hook. It replaces its patterns by one operator, which
finds FlashInfer and its workspaces through three names of its module. Only those names are
replaced, so vLLM's other users of FlashInfer keep the original.
"""

from torch.distributed import ProcessGroup
from vllm.compilation.passes.fusion import allreduce_rms_fusion

import warpweld
from warpweld.compat.flashinfer import comm

from . import log

_workspaces: dict[ProcessGroup, comm.AllReduceFusionWorkspace] = {}
_originals: dict[str, object] = {}


def _workspace(*, group: ProcessGroup, **_sizes: object) -> comm.AllReduceFusionWorkspace:
    log.takes("the fused all-reduce and RMSNorm")
    return _workspaces[group]


def add(ranks: ProcessGroup, group: warpweld.Group) -> None:
    """Makes the fused all-reduces among `ranks` run on `group`, whatever their size."""
    if allreduce_rms_fusion.flashinfer_comm is None:
        return  # Without FlashInfer the operator does not exist, and vLLM fuses nothing.
    # For this backend vLLM leaves the choice of algorithm to the workspace.
    _workspaces[ranks] = comm.AllReduceFusionWorkspace(group, "mnnvl")
    names = vars(allreduce_rms_fusion)
    ours = {
        "flashinfer_comm": comm,
        "get_fi_ar_workspace": _workspace,
        "get_fi_ar_quant_workspace": _workspace,
    }
    for name, value in ours.items():
        _originals.setdefault(name, names[name])
        names[name] = value


def remove(ranks: ProcessGroup) -> None:
    """Undoes `add`."""
    _workspaces.pop(ranks, None)
    if not _workspaces:
        vars(allreduce_rms_fusion).update(_originals)
