"""FlashInfer's workspace for the fused all-reduce, which is a `Group` here."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
import torch.distributed as dist

from ..._bootstrap import Bootstrap, bootstrap_of
from ..._group import Group
from ..._native import Error


class CommBackend(Protocol):
    """What is used of FlashInfer's `CommBackend`. An mpi4py communicator has it too."""

    def Get_rank(self) -> int: ...
    def Get_size(self) -> int: ...
    def allgather(self, data: bytes, /) -> Sequence[bytes]: ...


class AllReduceFusionWorkspace:
    """What `allreduce_fusion` runs on. `create_allreduce_fusion_workspace` makes one.

    It can also be made around a `Group` that exists already, and then takes messages of any size.
    """

    def __init__(
        self, group: Group, backend: str = "trtllm", message_bytes: float = math.inf
    ) -> None:
        self.group, self.backend, self._message_bytes = group, backend, message_bytes
        self.world_size, self.rank = group.size, group.rank

    def is_buffer_size_sufficient(
        self,
        tp_size: int,
        num_tokens: int,
        hidden_dim: int,
        dtype: torch.dtype,
        use_oneshot: object = None,
    ) -> bool:
        """Whether the workspace was made for such a message, under either strategy."""
        message_bytes = num_tokens * hidden_dim * dtype.itemsize
        return tp_size == self.world_size and message_bytes <= self._message_bytes

    def destroy(self) -> None:
        """Frees the workspace, as `Group.close` does."""
        self.group.close()


def create_allreduce_fusion_workspace(
    backend: str = "auto",
    world_size: int | None = None,
    rank: int | None = None,
    max_token_num: int | None = None,
    hidden_dim: int | None = None,
    dtype: torch.dtype | None = None,
    gpus_per_node: int | None = None,
    comm_backend: CommBackend | None = None,
    force_oneshot_support: bool = False,
    group: dist.ProcessGroup | None = None,
    *,
    top_k: int | None = None,
    rms_eps: float | None = None,
    weight_bias: float | None = None,
    routed_scaling_factor: float | None = None,
    include_shared_expert: bool | None = None,
    add_residual: bool | None = None,
    write_residual_output: bool | None = None,
    apply_rms_norm: bool | None = None,
    output_dtype: torch.dtype | None = None,
    dynamic_fp8: bool | None = None,
    write_norm_output: bool | None = None,
    config: object = None,
) -> AllReduceFusionWorkspace:
    """Makes a workspace on the current GPU. All ranks call this together.

    The ranks are those of `group`, or else of `comm_backend`, or else of the default process group.
    "mnnvl" requires NVLS multicast, while "auto" and "trtllm" use it where it works. The ranks find
    out for themselves which of them share a host, so they need no `gpus_per_node`.
    """
    if backend not in ("auto", "trtllm", "mnnvl"):
        raise Error(f'`backend` is {backend!r}, but must be "auto", "trtllm" or "mnnvl"')
    compiled_in = {
        "top_k": top_k,
        "rms_eps": rms_eps,
        "weight_bias": weight_bias,
        "routed_scaling_factor": routed_scaling_factor,
        "include_shared_expert": include_shared_expert,
        "add_residual": add_residual,
        "write_residual_output": write_residual_output,
        "apply_rms_norm": apply_rms_norm,
        "output_dtype": output_dtype,
        "dynamic_fp8": dynamic_fp8,
        "write_norm_output": write_norm_output,
        "config": config,
    }
    for name, value in compiled_in.items():
        if value is not None:
            raise Error(f'`{name}` is only for FlashInfer\'s backend "mnnvl-cutedsl"; leave it out')
    if max_token_num is None or hidden_dim is None or dtype is None:
        raise Error("`max_token_num`, `hidden_dim` and `dtype` size the workspace; give all three")

    if group is None and comm_backend is not None:
        gather = comm_backend.allgather
        ranks = Bootstrap(
            comm_backend.Get_rank(), comm_backend.Get_size(), lambda x: list(gather(x))
        )
    else:
        ranks = bootstrap_of(group)
    for name, given, found in (("world_size", world_size, ranks.size), ("rank", rank, ranks.rank)):
        if given not in (None, found):
            raise Error(f"`{name}` is {given}, but is {found} in the ranks' group; pass `group`")

    message_bytes = max_token_num * hidden_dim * dtype.itemsize
    made = Group(
        ranks,
        max_token_num,
        hidden_dim,
        dtype,
        transport="multicast" if backend == "mnnvl" else "auto",
        one_shot_limit=message_bytes if force_oneshot_support else None,
    )
    # This raises if the ranks have no peer access, so that an engine can turn to NCCL in time.
    made.prepare(dtype)
    return AllReduceFusionWorkspace(made, "trtllm" if backend == "auto" else backend, message_bytes)
