"""Counting placeholders and features, for the fixes that check or merge them."""

from ._models import Module, Tensor, takes, token_id

CAUSE = (
    "The likely cause is truncation (raise or unset max_prompt_length or max_length), or a placeholder that the "
    "model sampled (add it to suppress_tokens)."
)


def placeholders(model: Module, ids: Tensor) -> Tensor:
    marker = getattr(model, "image_token_id", None)
    marker = token_id(getattr(model, "config", None), "image") if marker is None else marker
    return None if marker is None or ids is None else ids == marker


def assert_in_graph(condition: Tensor) -> None:
    """Reading the value on the host would break the graph."""
    import torch

    torch._assert_async(condition, "vlfix: image features and placeholders do not match. " + CAUSE)


def is_compiling() -> bool:
    import torch

    return bool(torch.compiler.is_compiling())


def feature_count(features: Tensor) -> int:
    return int(features.numel() // features.shape[-1])


def is_merger(cls: type) -> bool:
    return takes(cls, "inputs_merger", "input_ids", "inputs_embeds", "image_hidden_states")


def scatter_checked(embeddings: Tensor, slots: Tensor, features: Tensor) -> Tensor:
    if slots.sum() != len(features):
        raise ValueError(f"vlfix: there are {len(features)} features for {int(slots.sum())} placeholders. {CAUSE}")
    return embeddings.masked_scatter(slots[..., None].to(embeddings.device), features.to(embeddings))
