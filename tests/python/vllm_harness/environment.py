"""Makes the fetched sources importable, and switches the plugin on.

No class of vLLM is replaced. What is missing is its compiled extension, whose operators are
declared from vLLM's own list and get no kernels, so a test that reached one would fail.
"""

import functools
import os
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch

from .sources import BINDINGS, VARIABLE

# Modules that vLLM must be able to import, with the names that it needs. The first two are
# compiled. Structured output names the others' classes in annotations, and no layer calls them.
PLACEHOLDERS = {
    "vllm._C_stable_libtorch": (),
    "vllm.vllm_flash_attn._vllm_fa2_C": (),
    "llguidance": ("LLMatcher", "LLTokenizer"),
    "xgrammar": ("CompiledGrammar", "GrammarMatcher"),
}

extension = torch.library.Library("_C", "FRAGMENT")


def require() -> None:
    """Loads vLLM, or skips the calling test module."""
    if VARIABLE not in os.environ:
        pytest.skip(
            f"needs vLLM's sources in {VARIABLE}; see docs/vllm.md", allow_module_level=True
        )
    load()


def require_platform(device: str) -> None:
    """Skips a test on the simulator where vLLM has taken a GPU as its platform."""
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("beside a GPU, vLLM's layers take only CUDA tensors")


@functools.cache
def load() -> None:
    """Imports vLLM, and lets it find the plugin by its entry points."""
    folder = Path(os.environ[VARIABLE])
    sys.path.insert(0, str(folder / "sdist"))
    sys.path.append(str(folder / "site"))
    os.environ["WARPWELD_VLLM"] = "1"
    # Compiling vLLM's modules takes longer than the tests, and each rank would do it again.
    sys.dont_write_bytecode = False
    for package, classes in PLACEHOLDERS.items():
        sys.modules[package] = ModuleType(package)
        vars(sys.modules[package]).update(dict.fromkeys(classes, object))
    _declare_extension((folder / "sdist" / BINDINGS).read_text())

    import vllm.platforms
    import vllm.plugins

    if not torch.cuda.is_available():
        from .simulated import SimulatedPlatform

        vllm.platforms.current_platform = SimulatedPlatform()
    vllm.plugins.load_general_plugins()


def _declare_extension(bindings: str) -> None:
    definitions = re.sub(r"//.*", "", bindings).partition("STABLE_TORCH_LIBRARY_IMPL")[0]
    for literals in re.findall(r'ops\.def\(((?:\s*"[^"]*")+)\s*\)', definitions):
        schema = "".join(re.findall(r'"([^"]*)"', literals))
        name = extension.define(schema)
        # vLLM asks at import which matrix kernels it was built with.
        if "_support" in name and schema.endswith("bool"):
            extension.impl(name, lambda capability: False, "CompositeExplicitAutograd")
