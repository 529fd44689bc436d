"""Keeps a group's calls in order when they move between PyTorch's streams, and at exit."""

import atexit
import os
import sys

import torch
from torch.cuda import Stream

from ._device import wait_for_stream
from ._native import Error

# Every stream that a collective may still be running on. PyTorch never destroys its streams.
_busy: set[Stream] = set()


class GroupStreams:
    """The streams of a group's latest calls. The simulator has none, since its calls wait."""

    def __init__(self, ordinal: int | None) -> None:
        self._ordinal = ordinal
        self._latest: set[Stream] = set()

    def switch(self) -> None:
        """Orders the current stream behind the latest calls. It runs when the stream changes."""
        current = torch.cuda.current_stream(self._ordinal)
        # No wait may cross the edge of a capture. Whoever replays a graph orders it.
        captures = _is_capturing(current)
        earlier = {stream for stream in self._latest if _is_capturing(stream) == captures}
        for stream in earlier - {current}:
            current.wait_stream(stream)
        self._latest = self._latest - earlier | {current}
        _busy.add(current)

    def wait(self) -> None:
        """Waits for the latest calls, and for the current stream, where a graph may replay some."""
        if self._ordinal is not None:
            streams = self._latest | {torch.cuda.current_stream(self._ordinal)}
            if any(map(_is_capturing, streams)):
                raise Error(
                    "this call waits for the GPU, so make it outside a CUDA graph's capture"
                )
            for stream in streams:
                _wait(stream)


def _is_capturing(stream: Stream) -> bool:
    with torch.cuda.stream(stream):
        return bool(torch.cuda.is_current_stream_capturing())


def _wait(stream: Stream) -> None:
    try:
        with torch.cuda.stream(stream):
            wait_for_stream(stream.device_index)
    except KeyboardInterrupt:
        # The exit would otherwise take up the same wait again.
        _busy.clear()
        raise


@atexit.register
def _finish_calls() -> None:
    """Lets queued collectives run, because the other ranks need this rank's part of them."""
    if not hasattr(sys, "last_value"):  # After an uncaught exception the peers may never join them.
        # A graph may have replayed some on the current stream.
        for stream in _busy | {torch.cuda.current_stream(it.device) for it in _busy}:
            _wait(stream)


os.register_at_fork(after_in_child=_busy.clear)
