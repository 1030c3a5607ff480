"""Carries a prompt's per-token inputs on over its completion, and lines them up with a padded batch."""

from collections.abc import Collection, Mapping, Sequence

from vlfix._seams.models import takes, token_id
from vlfix._seams.upstream import Config, Processor, Tensor


def has_two_way_prefix(processor: Processor) -> bool:
    """Says whether token type 0 is a prompt that attends both ways, and type 1 its suffix, as in PaliGemma."""
    return takes(type(processor), "__call__", "suffix") or any(
        "PaliGemma" in c.__name__ for c in type(processor).__mro__
    )


def _continued(name: str, value: Tensor, count: int, is_prefix: bool) -> Tensor:
    import torch

    if name.endswith("position_ids"):
        steps = torch.arange(1, count + 1, device=value.device)
        return torch.cat([value, value[-1] + steps.view(-1, *[1] * (value.ndim - 1))])
    if value.ndim > 1:  # which images a token may read
        return torch.cat([value, value[-1:].expand(count, *value.shape[1:])])
    return torch.cat([value, value.new_full((count,), int(is_prefix and name == "token_type_ids"))])


def _by_token(name: str, tokens: Mapping[str, Tensor], ids: list[int]) -> Tensor:
    """Gives each token its kind's value, for ids that a tool loop or the user has put together."""
    pairs = set(zip(tokens["input_ids"].tolist(), tokens[name].tolist(), strict=True)) if tokens[name].ndim == 1 else ()
    table = dict(pairs)
    if not pairs or len(table) != len(pairs):
        raise ValueError(
            f"vlfix: the ids that are scored do not start with the processor's own encoding of the prompt, so their "
            f"`{name}` cannot be worked out. Use the processor's ids, uncut, and no tool that adds images."
        )
    return tokens[name].new_tensor([table.get(token, 0) for token in ids])


def _check_markers(prompt: list[int], ids: list[int], config: Config, has_a_tools_image: bool) -> None:
    for kind in ("image", "video"):
        if (marker := token_id(config, kind)) is not None and prompt.count(marker) != ids.count(marker):
            remedy = (
                "This processor encodes an image in another way when the row has more, so a tool cannot add one. "
                "Let the tools return text, or train another family."
                if has_a_tools_image
                else "Encode the rollout's prompts with that processor, uncut, and put settings such as max_pixels on "
                "the processor itself."
            )
            raise ValueError(
                f"vlfix: a scored row has {ids.count(marker)} {kind} tokens, but the trainer's processor makes "
                f"{prompt.count(marker)} of its prompt. {remedy}"
            )


def along_the_batch(
    rows: Sequence[Mapping[str, Tensor] | None],
    ids: Tensor,
    mask: Tensor,
    processor: Processor,
    config: Config,
    with_tools_images: Collection[int] = (),
) -> dict[str, Tensor]:
    """Returns [rows, N, ...] for each per-token input of the prompts. `rows` has None for a row with no media."""
    starts = [0] * len(rows) if mask is None else mask.long().argmax(1).tolist()
    fields: dict[str, Tensor] = {}
    is_prefix = has_two_way_prefix(processor)
    for row, (tokens, start, whole) in enumerate(zip(rows, starts, ids.tolist(), strict=True)):
        if tokens is None:
            continue
        prompt, real = tokens["input_ids"].tolist(), whole[start:]
        is_verbatim = real[: len(prompt)] == prompt
        if not is_verbatim:
            _check_markers(prompt, real, config, row in with_tools_images)
        if is_prefix:
            if not is_verbatim:
                raise ValueError(
                    "vlfix: this model needs to know where its prompt ends. Score the processor's own ids."
                )
            tokens = {**tokens, "token_type_ids": tokens["input_ids"] * 0}
        for name, value in tokens.items():
            if name != "input_ids":
                value = (
                    _continued(name, value, len(real) - len(prompt), is_prefix)
                    if is_verbatim
                    else _by_token(name, tokens, real)
                )
                if name not in fields:
                    fields[name] = value.new_zeros(*ids.shape, *value.shape[1:])
                fields[name][row, start:] = value
    if None in rows and (unmixable := [name for name, value in fields.items() if value.ndim > 2 or is_prefix]):
        raise ValueError(
            f"vlfix: this model reads its images through `{unmixable[0]}`, and gives a row with none another result "
            "beside rows that have one. Give every row an image, or train on the two kinds apart."
        )
    return fields
