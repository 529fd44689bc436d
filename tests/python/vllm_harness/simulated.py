"""The platform of a machine with no GPU."""

from typing import Any

import torch
from vllm.platforms.interface import DeviceCapability

from warpweld_vllm.cuda import WarpweldPlatform


class SimulatedPlatform(WarpweldPlatform):
    """The plugin's platform, with its tensors on the CPU, where the simulator takes them."""

    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> DeviceCapability:
        # On Hopper, vLLM cannot import its scan without Triton.
        return DeviceCapability(8, 0)

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "simulator"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        name = super().get_device_communicator_cls()
        return f"{__name__}.communicator" if name.startswith("warpweld") else name

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False


def communicator(**arguments: Any) -> object:
    """The plugin's communicator on the CPU. On a CUDA platform, vLLM would give it a GPU."""
    from warpweld_vllm.communicator import WarpweldCommunicator

    return WarpweldCommunicator(**{**arguments, "device": torch.device("cpu")})
