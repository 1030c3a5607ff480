"""Adds gradients that are already known to a loss's backward pass. It imports torch, so import it late."""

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
