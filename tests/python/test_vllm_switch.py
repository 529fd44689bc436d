"""The plugin's entry points, and the variable that switches it on."""

# ruff: noqa: E402, F401, F811

import os
import subprocess
import sys

import pytest
from vllm_harness import environment

environment.require()

import vllm
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.custom_op import op_registry_oot
from vllm.platforms import current_platform
from vllm_harness.fixtures import vllm_log

import warpweld_vllm


def python(program, **variables):
    return subprocess.run([sys.executable, "-c", program], env=os.environ | variables, check=True)


@pytest.mark.parametrize("value", ["", "0"])
def test_switched_off_it_imports_nothing(value):
    program = """
import sys
from importlib.metadata import entry_points
for group in ("vllm.general_plugins", "vllm.platform_plugins"):
    assert entry_points(group=group)["warpweld"].load()() is None
assert not {"torch", "vllm", "warpweld"} & set(sys.modules)
"""
    python(program, WARPWELD_VLLM=value)


def test_vllm_takes_the_platform_and_leaves_cuda_uninitialised(gpu):
    # vLLM loads plugins before it forks its workers.
    program = """
import torch
from vllm_harness import environment
environment.load()
from vllm.platforms import current_platform
assert type(current_platform).__name__ == "WarpweldPlatform", current_platform
assert not torch.cuda.is_initialized()
"""
    python(program, PYTHONPATH=os.pathsep.join(sys.path))


def test_another_value_is_an_error(monkeypatch):
    monkeypatch.setenv("WARPWELD_VLLM", "yes")
    with pytest.raises(ValueError, match="WARPWELD_VLLM is 'yes', but must be 1"):
        warpweld_vllm.register()


def test_another_release_of_vllm_is_an_error(monkeypatch):
    monkeypatch.setattr(vllm, "__version_tuple__", (0, 37, 0))
    with pytest.raises(RuntimeError, match="Install vLLM 0.36, or unset WARPWELD_VLLM"):
        warpweld_vllm.register()


def test_vllm_may_load_the_plugin_again():
    warpweld_vllm.register()
    assert op_registry_oot["MambaMixer2"].__module__ == "warpweld_vllm.mixer"


@pytest.mark.parametrize("option", ["disable_custom_all_reduce", "enable_elastic_ep"])
def test_an_option_keeps_vllms_communicator(vllm_log, option):
    config = VllmConfig()
    setattr(config.parallel_config, option, True)
    with set_current_vllm_config(config):
        assert current_platform.get_device_communicator_cls().endswith(".CudaCommunicator")
    assert "warpweld leaves the all-reduce to vLLM" in vllm_log.text
