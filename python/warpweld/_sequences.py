"""The keywords that describe a batch and its states to the convolution and the recurrences."""

import torch
from torch import Tensor

from ._epilogue import LaunchOptions
from ._operator import Arguments, Launch


class Sequences(LaunchOptions, total=False):
    """How a batch's tokens divide into sequences, and where their states lie.

    The tables are `int32` tensors on the device, and the kernels check their entries there. With no
    tensor of states, sequences start from zeros and store nothing.
    """

    sequences: int | None
    """The number of sequences among which the tokens divide evenly."""
    offsets: Tensor | None
    """Sequence `i` has the tokens `offsets[i]:offsets[i + 1]`. This is `cu_seqlens`."""
    slots: Tensor | None
    """The slot of each sequence's state, `[sequences]` or `[sequences, columns]`. The default is
    its index, and a negative slot marks padding."""
    write_slots: Tensor | None
    """The slot that each sequence ends in, if that is another."""
    resumed: Tensor | None
    """Whether each sequence starts from its slot, and not from zeros: `bool` or `uint8`."""
    null_slot: int | None
    """A slot number that marks padding too. With one, `out` receives zeros for padding."""
    num_accepted_tokens: Tensor | None
    """How many of each sequence's tokens were accepted after the last speculative step."""
    checkpoint_lengths: Tensor | None
    """`[sequences, entries]`: the numbers of tokens after which the state is also saved."""
    checkpoint_slots: Tensor | None
    """`[sequences, entries]`: the slots in which those states are saved."""
    state_pool: Tensor | None
    """The states, updated in place. It serves each role below that has no tensor of its own."""
    initial_states: Tensor | None
    last_states: Tensor | None
    checkpoint_states: Tensor | None


class ScaledStates(Sequences, total=False):
    """The keywords of a recurrence, whose states of `int8` or `float8_e4m3fn` need scales.

    Each tensor of scales goes with one tensor of states, and has a `float32` for each of its rows.
    """

    state_scales: Tensor | None
    initial_scales: Tensor | None
    last_scales: Tensor | None
    checkpoint_scales: Tensor | None


def zero_padding(arguments: Arguments) -> None:
    """Makes a call write zeros for padding, which in a new tensor would otherwise be undefined."""
    if arguments.get("null_slot") is None:
        arguments["null_slot"] = -1


def launch_on_sequences(
    launch: Launch, arguments: Arguments, like: Tensor, out: Tensor | None
) -> Tensor:
    """Launches an operation, and returns its result, which is `out` or a new tensor like `like`."""
    is_new = out is None
    if out is None:
        out = torch.empty_like(like)
        zero_padding(arguments)
    arguments["out"] = out
    launch(arguments, is_new)
    return out
