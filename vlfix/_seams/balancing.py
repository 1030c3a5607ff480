"""Keeps the blank media that hold the ranks in step out of the experts' balancing loss."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from vlfix._seams.models import is_model, submodules
from vlfix._seams.upstream import Module, Tensor


@contextlib.contextmanager
def outside_the_balancing_loss(model: Module, mask_the_blanks: Callable[[Tensor], object]) -> Iterator[None]:
    """That loss counts the tokens in the mask that the backbone was called with. The backbone keeps a true copy."""

    def swap_the_masks(_: Module, args: object, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if getattr(mask := kwargs.get("attention_mask"), "ndim", 0) == 2:
            assert mask is not None
            kwargs = kwargs | {"attention_mask": mask.clone()}
            mask_the_blanks(mask)
        return args, kwargs

    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    headless = [part for part in submodules(model) if is_model(type(part)) and head not in submodules(part)]
    backbone = next((part for part in headless if embeddings in submodules(part)), None)
    with backbone.register_forward_pre_hook(swap_the_masks, with_kwargs=True) if backbone else contextlib.nullcontext():
        yield
