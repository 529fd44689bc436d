"""vLLM's entry points to warpweld, which do nothing unless `WARPWELD_VLLM` is 1.

vLLM imports every installed plugin in every process. So this package lies beside `warpweld`, and
imports it only when the plugin is switched on.
"""

import os

SWITCH = "WARPWELD_VLLM"
RELEASE = (0, 36)


def _is_on() -> bool:
    value = os.environ.get(SWITCH, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{SWITCH} is {value!r}, but must be 1 for warpweld's kernels, or 0")
    return value == "1"


def _require_supported_vllm() -> None:
    import vllm
    from vllm.platforms import current_platform

    # The mixer reads vLLM's metadata, whose meaning may change in any release.
    if vllm.__version_tuple__[:2] != RELEASE:
        release = "{}.{}".format(*RELEASE)
        raise RuntimeError(
            f"warpweld's plugin is for vLLM {release}, but this is {vllm.__version__}. "
            f"Install vLLM {release}, or unset {SWITCH}."
        )
    if not current_platform.is_cuda():
        raise RuntimeError(f"warpweld needs an NVIDIA GPU, but vLLM found none. Unset {SWITCH}.")


def platform() -> str | None:
    """The entry point in `vllm.platform_plugins`: names the class of vLLM's platform."""
    if not _is_on():
        return None
    from vllm.platforms import cuda_platform_plugin

    return "warpweld_vllm.cuda.WarpweldPlatform" if cuda_platform_plugin() else None


def register() -> None:
    """The entry point in `vllm.general_plugins`: replaces the Mamba-2 mixer and its gated norm."""
    if _is_on():
        _require_supported_vllm()
        # The modules register their classes, and Python runs each module only once.
        from . import gated_norm, mixer  # noqa: F401
