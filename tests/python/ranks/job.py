"""What a check is given, and how one is found."""

import importlib
from functools import cached_property

import pytest
import torch
import torch.distributed as dist

import warpweld

MODULES = ["collectives", "plans", "compiled", "flashinfer", "failures", "lifetimes", "manual"]
TOKENS, HIDDEN = 8, 128


def checks():
    """Each function named `check_*`, by its module's name and the rest of its own."""
    modules = {name: importlib.import_module(f"ranks.{name}") for name in MODULES}
    return {
        f"{name}.{member.removeprefix('check_')}": function
        for name, module in modules.items()
        for member, function in vars(module).items()
        if member.startswith("check_")
    }


class Job:
    """One rank's view of one check. All ranks draw the same numbers."""

    def __init__(self, device):
        self.device, self.rank, self.size = device, dist.get_rank(), dist.get_world_size()
        torch.manual_seed(0)

    def new_group(self, process_group=None, **options):
        options = {"device": self.device, "timeout": 40} | options
        return warpweld.Group(process_group, TOKENS, HIDDEN, **options)

    @cached_property
    def group(self):
        return self.new_group()

    def values(self, *shape, dtype=torch.bfloat16):
        return torch.randn(shape).to(self.device, dtype)

    def addends(self, *shape, dtype=torch.bfloat16):
        """This rank's addend, and the sum of all, in `float32` and in rank order."""
        addends = self.values(self.size, *shape, dtype=dtype)
        return addends[self.rank].clone(), sum(addends.float()).to(dtype)

    def require_gpu(self):
        if self.device == "cpu":
            pytest.skip("it means nothing without a GPU")

    def finish(self):
        if "group" in vars(self):
            self.group.close()
        warpweld.synchronize(self.device)


def rms_norm(z, gamma, eps=1e-6):
    return torch.nn.functional.rms_norm(z.float(), z.shape[-1:], gamma.float(), eps).to(z.dtype)


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
