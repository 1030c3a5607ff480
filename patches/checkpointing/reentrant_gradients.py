"""Reentrant checkpointing drops a layer's gradients unless one of its positional inputs requires one.

The usual cure hooks the text embeddings alone, so adapters in a vision tower learn nothing. Here a layer with
trainable weights gets an extra input that requires a gradient. Tensors passed by keyword, such as Mllama's image
states, become inputs too: otherwise the replay runs backward through the graph that made them, and frees it. So do
those inside a tuple or a dict, and what a layer leaves in a dict for later layers becomes one of its outputs.
"""

import functools
from collections.abc import Callable
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault, Wrap
from vlfix._seams.checkpointing import REENTRANT, is_tracked, layers_behind
from vlfix._seams.upstream import Tensor
from vlfix.patches.checkpointing._containers import Carrier, is_dict, needs_carrying


@functools.cache
def _weight_watcher() -> type:
    import torch

    class WeightWatcher(torch.overrides.TorchFunctionMode):
        """Notes whether this thread computes anything from a tensor that requires a gradient."""

        saw_one = False

        def __torch_function__(self, function: Any, _: object, args: Any = (), kwargs: Any = None) -> object:
            result = function(*args, **(kwargs or {}))
            if not self.saw_one and (torch.is_tensor(result) or type(result) in (tuple, list)):
                self.saw_one = any(map(is_tracked, torch.utils._pytree.tree_leaves((args, kwargs))))
            return result

    return WeightWatcher


def _each_tensor(output: object, convert: Callable[[Tensor], Tensor]) -> object:
    import torch

    if isinstance(output, tuple):
        return tuple(convert(value) if torch.is_tensor(value) else value for value in output)
    return convert(output) if torch.is_tensor(output) else output


def _with_an_extra_input(call: Call) -> object:
    """Runs the checkpoint with one more input, which requires a gradient."""
    # A method's owner may have trainable weights that the method never uses. The result then is stock's.
    import torch

    function, inputs, watcher = call.args[1], call.args[3:], _weight_watcher()()

    def run(*values: Any) -> Any:
        if torch.is_grad_enabled():  # the replay, which raises if it finds nothing to differentiate
            output = function(*values[:-1])
            if any(map(is_tracked, output if isinstance(output, tuple) else (output,))):
                return output
            return _each_tensor(output, lambda value: value.detach().requires_grad_(value.is_floating_point()))
        with watcher:
            return function(*values[:-1])

    call.args[1] = run
    call.args.append(torch.zeros((), requires_grad=True, device="cpu"))
    output = call.run()
    if watcher.saw_one and any(map(is_tracked, output if isinstance(output, tuple) else (output,))):
        acted(__name__)
        return output
    torch.utils.checkpoint.check_backward_validity(inputs)
    return _each_tensor(output, torch.Tensor.detach)


def _trains(function: object) -> bool:
    return any(weight.requires_grad for layer in layers_behind(function) for weight in layer.parameters())


def connect_to_the_graph(call: Call) -> object:
    import torch

    if not torch.is_grad_enabled() or len(call.args) < 3:
        return call.run()
    function, count, is_connected = call.args[1], len(call.args) - 3, any(map(is_tracked, call.args[3:]))
    keywords = function.keywords if isinstance(function, functools.partial) else {}
    if any(map(needs_carrying, (*call.args[3:], *keywords.values()))):
        acted(__name__)
        bare = functools.partial(function.func, *function.args) if keywords else function
        carrier = Carrier([*call.args[3:], *keywords.values()], is_dict)

        def call_layer(values: list[object]) -> object:
            return bare(*values[:count], **dict(zip(keywords, values[count:], strict=True)))

        call.args[1:] = [lambda *stand_ins: carrier.run(call_layer, stand_ins), call.args[2], *carrier.inputs.values()]
        is_connected = any(map(is_tracked, call.args[3:]))
        return carrier.unpack(call.run() if is_connected or not _trains(function) else _with_an_extra_input(call))
    # The replay reaches a leaf by itself.
    lifted = {
        name: value for name, value in keywords.items() if is_tracked(value) and not (is_connected and value.is_leaf)
    }
    if lifted:
        acted(__name__)
        call.args[1] = lambda *values: function(*values[:count], **dict(zip(lifted, values[count:], strict=True)))
        call.args += lifted.values()
    elif not is_connected and _trains(function):
        return _with_an_extra_input(call)
    return call.run()


FAULT = Fault(
    id="reentrant-gradients",
    kind="wrong",
    trigger="Training adapters in the vision tower, or Gemma 4, with reentrant checkpointing.",
    setting="reentrant checkpointing",
    effect="With reentrant checkpointing, vision adapters and keys that layers share get no gradient.",
    remedy="Every checkpointed layer with trainable weights joins the backward pass.",
    affects={"transformers": ">=4.45"},
    stock_runs=[{"transformers": "<5"}],
    errors=[
        "None of the inputs have requires_grad=True. Gradients will be None",
        ErrorPattern(
            "Trying to backward through the graph a second time",
            inside=["checkpoint.py:backward"],
            needs_a_traceback=True,
        ),
    ],
    upstream=["https://github.com/huggingface/peft/issues/2880"],
    fixes=[Wrap(REENTRANT, around=connect_to_the_graph)],
)
