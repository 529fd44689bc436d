"""The library's limits. The plugin must know them before a call, to choose vLLM's code instead."""

import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
PACK = 8
"""The head dimension, the state size and a gated norm's groups are multiples of this."""
MAX_STATE_SIZE = 256
MAX_CONV_WIDTH = 8
MAX_GATED_NORM_WIDTH = 16384
MAX_NORM_WIDTH = 1 << 20
