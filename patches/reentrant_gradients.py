"""Reentrant checkpointing drops a layer's gradients unless one of its positional inputs requires one.

The usual cure hooks the text embeddings alone, so adapters in a vision tower learn nothing. Here a layer with
trainable weights gets an extra input that requires a gradient. Tensors passed by keyword, such as Mllama's image
states, become inputs too: otherwise the replay runs backward through the graph that made them, and frees it.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from vlfix._call import Call
from vlfix._fault import Fault, Wrap

from ._models import Module


def layers_behind(function: Any, depth: int = 0) -> Iterator[Module]:
    import torch

    if isinstance(function, torch.nn.Module):
        yield function
    elif depth < 3:
        parts = [getattr(function, "__self__", None)]
        if isinstance(function, functools.partial):
            parts += [function.func, *function.args[:1]]
        for cell in getattr(function, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # an empty cell
                parts.append(cell.cell_contents)
        for part in filter(callable, parts):
            yield from layers_behind(part, depth + 1)


def _is_tracked(value: Any) -> bool:
    return getattr(value, "requires_grad", False) is True


def connect_to_the_graph(call: Call) -> None:
    import torch

    if not torch.is_grad_enabled():
        return
    function, inputs = call.args[1], call.args[3:]
    keywords = function.keywords if isinstance(function, functools.partial) else {}
    lifted = {name: value for name, value in keywords.items() if _is_tracked(value)}
    extra = list(lifted.values())
    if not extra:
        if any(map(_is_tracked, inputs)):
            return
        if not any(weight.requires_grad for layer in layers_behind(function) for weight in layer.parameters()):
            return
        extra = [torch.zeros((), requires_grad=True)]
    count = len(inputs)

    def run(*values: Any) -> Any:
        return function(*values[:count], **dict(zip(lifted, values[count:], strict=False)))

    call.args[1] = run
    call.args += extra


FAULT = Fault(
    id="reentrant-gradients",
    effect="With reentrant checkpointing, vision adapters and towers with frozen embeddings get no gradient.",
    remedy="Every checkpointed layer with trainable weights joins the backward pass.",
    affects={"transformers": ">=4.45"},
    errors=[
        "None of the inputs have requires_grad=True. Gradients will be None",
        "Trying to backward through the graph a second time",
    ],
    upstream=["https://github.com/huggingface/peft/issues/2880"],
    fixes=[Wrap("torch.utils.checkpoint:CheckpointFunction.apply", before=connect_to_the_graph)],
    probe="gradients:with_frozen_embeddings",
)
