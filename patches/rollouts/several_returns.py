"""For `num_return_sequences` and beams, `generate` repeats each entry of each input in its place.

That suits an input with an entry for each row. A row's images `a, b` become `a, a, b, b`, so one copy sees `a, a`.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import DECLINED, ErrorPattern, Fault, Wrap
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


def _layouts(inputs: dict[str, Any], is_marker: Tensor) -> dict[int, list[int]]:
    """Takes one kind of media, under an image's names. Returns each row's entries in an input, by its length."""
    pixels: Any = inputs.get("pixel_values")
    if not hasattr(pixels, "ndim") or not is_marker.any() or (len(pixels) == len(is_marker) and is_marker.any(1).all()):
        return {}
    if (counts := _images_in_each_row(is_marker, inputs)) is None:
        raise ValueError(
            "vlfix: generate() would mix up these rows' images or videos as it repeats them, and which belong to which "
            "row cannot be told. Repeat the prompts before you encode them, and leave num_return_sequences at 1."
        )
    layouts = {sum(counts): counts}
    if (grids := inputs.get("image_grid_thw")) is not None:
        layouts |= {len(pixels): [int(row_grids.prod(-1).sum()) for row_grids in grids.split(counts)]}
    return layouts


def repeat_each_rows_media(call: Call) -> object:
    times, ids, inputs = call.get("expand_size") or 1, call.get("input_ids"), dict(call.kwargs)
    if times == 1 or ids is None:
        return call.run()
    (image, video), layouts = context.media_markers, dict[str, dict[int, list[int]]]()
    is_by_row = getattr(inputs.get("pixel_values"), "ndim", 0) >= 5 and inputs.get("image_sizes") is None
    if image is not None and not is_by_row:
        of_images = _layouts(inputs, ids == image)
        layouts |= {name: of_images for name in inputs if name.startswith(("pixel_", "image_")) and "video" not in name}
    if video is not None:
        renamed = {"pixel_values": inputs.get("pixel_values_videos"), "image_grid_thw": inputs.get("video_grid_thw")}
        of_videos = _layouts(renamed, ids == video)
        layouts |= {name: of_videos for name in inputs if "video" in name or name == "second_per_grid_ts"}
    ids, expanded = call.run()
    for name, by_rows in layouts.items():
        if getattr(inputs[name], "ndim", 0) > 0 and (counts := by_rows.get(len(inputs[name]))):
            expanded[name] = _repeated_by_row(inputs[name], counts, times)
    acted(__name__, any(max(counts) > 1 for by_rows in layouts.values() for counts in by_rows.values()))
    return ids, expanded


def repeat_each_rows_features(call: Call) -> object:
    """Repeats a row's features together. 5.18 encodes the media first, and then repeats each one's in their place."""
    ids, outputs, times = call.get("input_ids"), call.get("mm_encoder_output"), call.get("expand_size")
    counts = {}
    for kind, output in outputs.items():
        marker = token_id(call.instance.config, kind)
        if ids is None or marker is None or getattr(output, "pooler_output", None) is None:
            return DECLINED
        counts[kind] = _by_share((ids == marker).sum(1).tolist(), list(map(len, output.pooler_output)))
    if None in counts.values() or all(max(row_counts or ()) <= 1 for row_counts in counts.values()):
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


def note_the_markers(call: Call) -> object:
    """The method that repeats is static, and so cannot ask its model."""
    with context.having(media_markers=tuple(token_id(call.instance.config, kind) for kind in ("image", "video"))):
        return call.run()


FAULT = Fault(
    id="several-returns",
    kind="wrong",
    trigger="Sampling with num_return_sequences or beams, from prompts that have several images, tiles or videos.",
    setting="num_return_sequences",
    effect="Each of a prompt's several sequences is drawn from a mix of the wrong images.",
    remedy="A row's images are repeated together, and so are its videos.",
    affects={"transformers": ">=4.45"},
    harms=Subject.sees_images,
    stock_runs=(),
    errors=[
        ErrorPattern(
            "Image features and image tokens do not match: tokens: 8, features 4",
            inside=["utils.py:_sample"],
            needs_a_traceback=True,
            sizes=lambda tokens, features: (
                0 < features < tokens and tokens % features == 0
            ),  # only the ids are repeated
        )
    ],
    upstream=["https://github.com/huggingface/transformers/issues/37900"],
    fixes=[
        Wrap(
            f"{MIXIN}._expand_multimodal_outputs",
            replace=repeat_each_rows_features,
            needs=("input_ids", "mm_encoder_output", "expand_size"),
            only_on={"transformers": ">=5.18,<5.19"},
        ),
        Wrap(GENERATE, around=note_the_markers, place=places.Generate.SEVERAL_RETURNS),
        Wrap(
            f"{MIXIN}._expand_inputs_for_generation", around=repeat_each_rows_media, needs=("expand_size", "input_ids")
        ),
    ],
)
