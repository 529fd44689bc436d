"""Lets vLLM's compiler run on a PyTorch older than the one that vLLM pins."""

import inspect
import operator

from torch.fx.passes import split_module as module

_split_module = module.split_module


def _split_into_tuples(*args, tuple_return, **kwargs):
    """Splits a graph, and makes each part that has one result return it in a tuple."""
    whole = _split_module(*args, **kwargs)
    for call in whole.graph.find_nodes(op="call_module"):
        part = getattr(whole, call.target)
        output = part.graph.output_node()
        if not isinstance(output.args[0], tuple | list):
            output.args = (output.args,)
            part.recompile()
            with whole.graph.inserting_after(call):
                result = whole.graph.call_function(operator.getitem, (call, 0))
            call.replace_all_uses_with(result, lambda user, result=result: user is not result)
    whole.recompile()
    return whole


def add_tuple_return():
    if "tuple_return" not in inspect.signature(_split_module).parameters:
        module.split_module = _split_into_tuples
