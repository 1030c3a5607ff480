"""For `num_return_sequences` and beams, `generate` repeats each entry of each input in its place.

That suits an input with an entry for each row. A row's images `a, b` become `a, a, b, b`, so one copy sees `a, a`.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import DECLINED, Fault, Wrap
from vlfix._seams import places
from vlfix._seams.context import context
from vlfix._seams.generate import GENERATE, MIXIN
from vlfix._seams.models import token_id
from vlfix._seams.subject import Subject
from vlfix._seams.upstream import Tensor


def _by_share(tokens: list[int], sizes: list[int]) -> list[int] | None:
    """Returns each row's number of entries, where an entry's tokens are in proportion to its size."""
    counts, left, scale = [], sizes[::-1], sum(tokens)
    for wanted in (count * sum(sizes) for count in tokens):
        counts.append(0)
        while wanted > 0 and left:
            wanted, counts[-1] = wanted - left.pop() * scale, counts[-1] + 1
        if wanted:
            return None
    return counts


def _images_in_each_row(is_marker: Tensor, inputs: dict[str, Any]) -> list[int] | None:
    tokens, grids = is_marker.sum(1).tolist(), inputs.get("image_grid_thw")
    if grids is not None:
        return _by_share(tokens, grids.prod(-1).tolist())
    entries = len(inputs["pixel_values"] if inputs.get("image_sizes") is None else inputs["image_sizes"])
    if entries == sum(map(bool, tokens)) or len(tokens) == 1:
        return [entries if len(tokens) == 1 else int(bool(count)) for count in tokens]
    if inputs.get("image_sizes") is None:
        return _by_share(tokens, [1] * entries)
    runs = (is_marker.int().diff(dim=1, prepend=is_marker[:, :1].int() * 0) > 0).sum(1).tolist()
    return runs if sum(runs) == entries else None


def _repeated_by_row(value: Tensor, counts: list[int], times: int) -> Tensor:
    import torch

    return torch.cat([part for part in value.split(counts) for _ in range(times)])


def repeat_each_rows_images(call: Call) -> object:
    times, ids, pixels = call.get("expand_size") or 1, call.get("input_ids"), call.get("pixel_values")
    if times == 1 or context.image_marker is None or ids is None or not hasattr(pixels, "ndim"):
        return call.run()
    inputs, is_marker = dict(call.kwargs), ids == context.image_marker
    is_by_row = pixels.ndim >= 5 and inputs.get("image_sizes") is None
    if is_by_row or not is_marker.any() or (len(pixels) == len(ids) and is_marker.any(1).all()):
        return call.run()
    if (images := _images_in_each_row(is_marker, inputs)) is None:
        raise ValueError(
            "vlfix: generate() would mix up these rows' images as it repeats them, and which belong to which row "
            "cannot be told. Repeat the prompts before you encode them, and leave num_return_sequences at 1."
        )
    layouts = {sum(images): images}
    if (grids := inputs.get("image_grid_thw")) is not None:
        layouts |= {len(pixels): [int(own.prod(-1).sum()) for own in grids.split(images)]}
    ids, expanded = call.run()
    for name, value in inputs.items():
        is_of_images = name.startswith(("pixel_", "image_")) and "video" not in name
        if is_of_images and getattr(value, "ndim", 0) > 0 and len(value) in layouts:
            expanded[name] = _repeated_by_row(value, layouts[len(value)], times)
    acted(__name__, max(map(max, layouts.values())) > 1)
    return ids, expanded


def repeat_each_rows_features(call: Call) -> object:
    """Does the same on 5.18, which encodes the media first, and then repeats each one's features in their place."""
    ids, outputs, times = call.get("input_ids"), call.get("mm_encoder_output"), call.get("expand_size")
    counts = {}
    for kind, output in outputs.items():
        marker = token_id(call.instance.config, kind)
        if ids is None or marker is None or getattr(output, "pooler_output", None) is None:
            return DECLINED
        counts[kind] = _by_share((ids == marker).sum(1).tolist(), list(map(len, output.pooler_output)))
    if None in counts.values() or all(max(own or ()) <= 1 for own in counts.values()):
        return DECLINED
    import torch

    acted(__name__)
    for kind, output in outputs.items():
        order = _repeated_by_row(torch.arange(len(output.pooler_output)), counts[kind] or [], times).tolist()
        output.pooler_output = _in_that_order(output.pooler_output, order)
        if (layers := getattr(output, "deepstack_features", None)) and torch.is_tensor(layers[0][0]):
            output.deepstack_features = [_in_that_order(layer, order) for layer in layers]
    return outputs


def _in_that_order(features: Any, order: list[int]) -> object:
    return features[order] if hasattr(features, "shape") else [features[place] for place in order]


def note_the_marker(call: Call) -> object:
    """The method that repeats is static, and so cannot ask its model."""
    with context.having(image_marker=token_id(call.instance.config, "image")):
        return call.run()


FAULT = Fault(
    id="several-returns",
    kind="wrong",
    trigger="Sampling with num_return_sequences or beams, from prompts that have several images or tiles.",
    effect="Each sequence is drawn from a mix of the wrong images.",
    remedy="A row's images are repeated together.",
    affects={"transformers": ">=4.45"},
    harms=Subject.sees_images,
    stock_runs=(),
    upstream=["https://github.com/huggingface/transformers/issues/37900"],
    fixes=[
        Wrap(
            f"{MIXIN}._expand_multimodal_outputs",
            replace=repeat_each_rows_features,
            needs=("input_ids", "mm_encoder_output", "expand_size"),
            only_on={"transformers": ">=5.18,<5.19"},
        ),
        Wrap(GENERATE, around=note_the_marker, place=places.Generate.SEVERAL_RETURNS),
        Wrap(
            f"{MIXIN}._expand_inputs_for_generation", around=repeat_each_rows_images, needs=("expand_size", "input_ids")
        ),
    ],
)
