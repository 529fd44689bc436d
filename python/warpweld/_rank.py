"""What a group's collectives and its executors share: the native group, and how to call it."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch.compiler import is_dynamo_compiling

from . import _native
from ._bootstrap import Bootstrap
from ._group_streams import GroupStreams
from ._operator import Arguments


class Rank:
    """This process's side of a group."""

    def __init__(
        self,
        native: "_native.Group",
        bootstrap: Bootstrap,
        streams: GroupStreams,
        device: torch.device,
    ) -> None:
        self.native, self.bootstrap, self.streams = native, bootstrap, streams
        # Every collective is said to write this tensor, so no compiler can reorder or drop one.
        with torch.inference_mode(False):
            token = torch.zeros(1, dtype=torch.int32, device=device)
        if token.is_cuda:
            # Inductor captures no CUDA graph that writes an input whose address may change.
            torch._dynamo.mark_static_address(token, guard=False)
        self.arguments: Arguments = {"token": token, "group": native.name}

    def call(self) -> AbstractContextManager[None]:
        """Encloses one collective. If it fails before it reaches the group, it still counts.

        Otherwise a rank that went on alone would have its next call paired with its peers' last.
        """
        return nullcontext() if is_dynamo_compiling() else self.native
