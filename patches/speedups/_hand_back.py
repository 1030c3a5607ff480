"""Prepares a loss's backward pass for prompts that had a pass of their own. It imports torch, so import it late."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch


class _HandBack(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, loss: torch.Tensor, gradients: Sequence[torch.Tensor], *_: torch.Tensor) -> torch.Tensor:
        context.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(context: Any, *of_the_loss: torch.Tensor) -> Any:
        # They come from earlier backward passes, so they have had any scaling of the loss already.
        gradients, context.gradients = context.gradients, None
        return of_the_loss[0], None, *gradients


def with_gradients(loss: torch.Tensor, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor:
    return _HandBack.apply(loss, [gradient for _, gradient in pairs], *(tensor for tensor, _ in pairs))


def _add_now(weight: Any, place: int, gradients: tuple[Any, ...], _: object) -> tuple[Any, ...] | None:
    if gradients[place] is None or weight.grad is None:
        return None
    weight.grad.add_(gradients[place])
    return *gradients[:place], None, *gradients[place + 1 :]


def sum_in_place(loss: torch.Tensor) -> None:
    """Adds each pass's share to a weight's gradient as it comes.

    Autograd would hold the completions' share of every weight until the prompts' is ready, which is a second copy of
    all gradients. Each weight's own node still runs last, so DDP reduces the whole.
    """
    uses, seen, waiting = defaultdict[Any, list[tuple[Any, int]]](list), {None}, [loss.grad_fn] * loss.requires_grad
    while waiting:
        node: Any = waiting.pop()
        for place, (earlier, _) in enumerate(node.next_functions):
            if hasattr(earlier, "variable"):
                uses[earlier.variable].append((node, place))
            elif earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)
    for weight, edges in uses.items():
        is_watched = weight._backward_hooks or weight._post_accumulate_grad_hooks
        if len(edges) > 1 and type(weight.grad) is torch.Tensor and not is_watched:
            for node, place in edges:
                node.register_hook(functools.partial(_add_now, weight, place))
