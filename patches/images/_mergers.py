"""Counting placeholders and features, for the fixes that check or merge them."""

import dis

from vlfix._engine.wrappers import stock_function
from vlfix._seams.models import takes, token_id
from vlfix._seams.upstream import Module, Tensor

CAUSE = (
    "The likely cause is truncation (raise or unset max_prompt_length or max_length), or a placeholder that the "
    "model sampled (add it to suppress_tokens)."
)


def placeholders(model: Module, ids: Tensor | None) -> Tensor | None:
    marker = getattr(model, "image_token_id", None)
    marker = token_id(getattr(model, "config", None), "image") if marker is None else marker
    return None if marker is None or ids is None else ids == marker


MISMATCH = "vlfix: image features and placeholders do not match. " + CAUSE
MERGERS = {"idefics2.Idefics2Model": ">=4.45,<5.20", "idefics3.Idefics3Model": ">=4.46,<5.20"}
"""What `is_merger` must pick."""


def feature_count(features: Tensor) -> int:
    return int(features.numel() // features.shape[-1])


def is_merger(cls: type) -> bool:
    return takes(cls, "inputs_merger", "input_ids", "inputs_embeds", "image_hidden_states")


def writes_into_the_embeddings(cls: type) -> bool:
    """Says whether the merger uses indexed assignment or `masked_scatter`, which both want the embeddings' dtype."""
    if not is_merger(cls) or "inputs_merger" not in vars(cls):
        return False
    steps = dis.get_instructions(stock_function(vars(cls)["inputs_merger"]))
    return any(step.opname == "STORE_SUBSCR" or str(step.argval).startswith("masked_scatter") for step in steps)


def scatter_checked(embeddings: Tensor, slots: Tensor, features: Tensor) -> Tensor:
    if slots.sum() != len(features):
        raise ValueError(f"vlfix: there are {len(features)} features for {int(slots.sum())} placeholders. {CAUSE}")
    return embeddings.masked_scatter(slots[..., None].to(embeddings.device), features.to(embeddings))
