"""Says in vLLM's log which code runs each part."""

from torch.compiler import is_dynamo_compiling
from vllm.logger import init_logger

# vLLM configures only the loggers below its own.
_logger = init_logger("vllm.plugins.warpweld")


def takes(part: str) -> None:
    """Logs, once, that warpweld runs `part`."""
    _logger.info_once("warpweld runs %s.", part)


def leaves(part: str, reason: str) -> None:
    """Logs, once for each reason, that vLLM's own code runs `part`."""
    # Dynamo cannot trace a logger.
    if not is_dynamo_compiling():
        _logger.warning_once("warpweld leaves %s to vLLM, because %s.", part, reason)


def writes_states(part: str, reason: str) -> None:
    """Logs, once, why `part` does not defer the writes of its states."""
    _logger.info_once("warpweld writes the states of %s at every step, because %s.", part, reason)
