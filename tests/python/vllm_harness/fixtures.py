"""Fixtures that the plugin's test modules share."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
import vllm.logger

from .environment import require_platform
from .runner import Runner, configure, reference_model, worker


@pytest.fixture
def vllm_log(caplog: pytest.LogCaptureFixture) -> Iterator[pytest.LogCaptureFixture]:
    """What vLLM's log receives, with no memory of the messages that it gives only once."""
    vllm.logger._print_info_once.cache_clear()
    vllm.logger._print_warning_once.cache_clear()
    logger = logging.getLogger("vllm")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture
def start(tmp_path: Path) -> Iterator[Callable[..., Runner]]:
    """Makes this process a worker for the rest of the test, and returns its runner."""
    with contextlib.ExitStack() as stack:

        def start(
            device: str,
            dtype: torch.dtype = torch.float32,
            sizes: dict[str, int] | None = None,
            **options: Any,
        ) -> Runner:
            require_platform(device)
            reference = reference_model(**(sizes or {}))
            config = configure(tmp_path, reference, dtype, **options)
            stack.enter_context(worker(config, tmp_path / "store"))
            return Runner(reference, device)

        yield start
