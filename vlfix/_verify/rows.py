"""Takes one sample out of a call. It shares no code with the fixes that split batches, so it can judge them."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import torch

from vlfix._seams.models import token_id
from vlfix._seams.trainers.samples import KINDS
from vlfix._seams.trainers.tickets import are_tickets
from vlfix._seams.upstream import Tensor
from vlfix._verify.calls import ModelCall, media_in
from vlfix._verify.evidence import on_the_placeholders
from vlfix._verify.policy import Policy
from vlfix._verify.spans import Span
from vlfix._verify.verdicts import CannotCheck

_ABOUT_THE_BATCH = re.compile(r"cu_seq_?lens.*|max_length_[qk]|seq_idx|packed_seq_lengths|cache_position|rope_deltas")
_ABOUT_VIDEOS = re.compile("video|second_per_grid")
_ABOUT_SOUNDS = re.compile("audio|input_features|input_values|feature_attention_mask")
_ABOUT_IMAGES = re.compile("pixel|image|patch|spatial|aspect|tiles|sizes|grid")
_CANNOT_SPLIT = "this model's pixels cannot be split by row"


def _kind_of(name: str) -> str:
    return "audio" if _ABOUT_SOUNDS.search(name) else "video" if _ABOUT_VIDEOS.search(name) else "image"


def _part(value: Any, counts: Sequence[int], index: int) -> Any:
    return value[sum(counts[:index]) : sum(counts[: index + 1])]


def _images_by_grid(patches: list[int], tokens: list[int]) -> list[int] | None:
    """Returns each sample's number of images, where every placeholder stands for equally many patches."""
    if not sum(tokens) or sum(patches) % sum(tokens):
        return None
    edges = [0, *itertools.accumulate(patches)]
    ends = [total * sum(patches) // sum(tokens) for total in itertools.accumulate(tokens)]
    if not set(ends) <= set(edges):
        return None
    return [last - first for first, last in itertools.pairwise([0, *map(edges.index, ends)])]


def _entries_by_sample(group: dict[str, Any], spans: Sequence[Span], ids: set[int], rows: int) -> list[list[int]]:
    """Returns the ways in which the group's tensors may be shared out, each as a count for every sample."""
    tokens = [sum(token in ids for token in span.with_padding) for span in spans]
    runs = [sum(is_in for is_in, _ in itertools.groupby(span.with_padding, ids.__contains__)) for span in spans]
    with_any, each_row = [min(count, 1) for count in tokens], [[1] * rows] * (len(spans) == rows)
    grids = next((value for name, value in group.items() if name.endswith("grid_thw")), None)
    if torch.is_tensor(grids):
        patches = grids.prod(-1).tolist()
        if (images := _images_by_grid(patches, tokens) or (runs if sum(runs) == len(grids) else None)) is None:
            images = with_any
        return [images, [sum(_part(patches, images, index)) for index in range(len(spans))], *each_row]
    pixels = next(iter(media_in(group).values()), ())
    has_sizes = any(re.search("size|shape|position", name) for name in group)
    ways = [*each_row * (getattr(pixels, "ndim", 0) > 4 and not has_sizes), with_any, runs]
    if len(pixels) and sum(tokens) and not has_sizes and not any(count * len(pixels) % sum(tokens) for count in tokens):
        ways.insert(len(ways) - 2, [count * len(pixels) // sum(tokens) for count in tokens])
    if torch.is_tensor(images := group.get("batch_num_images")) and len(images) == len(spans):
        ways.append(images.tolist())
    return [*ways, *each_row * (not sum(tokens) or len(group) > 1)]


def _media_of(policy: Policy, group: dict[str, Any], spans: Sequence[Span], index: int, rows: int) -> dict[str, Any]:
    """Returns one sample's share of the inputs that describe one kind of media."""
    own_id = token_id(policy.core.config, _kind_of(next(iter(group))))
    # Some families mark a video's frames as images.
    ids = {own_id} if own_id is not None and any(own_id in span.with_padding for span in spans) else policy.placeholders
    if any(ids.intersection(span.with_padding) for span in spans) and not spans[index].count(ids):
        return {}
    ways = _entries_by_sample(group, spans, ids, rows)
    share = {}
    for name, value in group.items():
        if (counts := next((way for way in ways if sum(way) == len(value)), None)) is None:
            raise CannotCheck(_CANNOT_SPLIT)
        share[name] = _part(value, counts, index)
    return share


def _positions(positions: Tensor, span: Span, rows: int) -> Tensor:
    """Returns a sample's positions, less what the padding or the samples before it have added."""
    of_the_span = positions.expand(*positions.shape[:-2], rows, -1)[..., span.row : span.row + 1, span.columns]
    return of_the_span - min(int(of_the_span[..., 0].min()), span.columns[0])


def sample_alone(policy: Policy, call: ModelCall, spans: Sequence[Span], span: Span) -> ModelCall:
    """Returns the call for one sample without its padding. Its columns are the span's, counted from zero."""
    (rows, width), row = call.shape, slice(span.row, span.row + 1)
    inputs: dict[str, Any] = {}
    groups: dict[str, dict[str, Any]] = {kind: {} for kind in KINDS}
    for name, value in call.inputs.items():
        shape = tuple(getattr(value, "shape", ()))
        if _ABOUT_THE_BATCH.fullmatch(name):
            continue
        if are_tickets(value):
            inputs[name] = value.flatten(0, -3)[row]
        elif shape and _ABOUT_SOUNDS.search(name):
            groups["audio"][name] = value
        elif name.endswith("position_ids") and shape[-1:] == (width,) and not _ABOUT_IMAGES.search(name):
            positions = _positions(value, span, rows)
            # A plain count is the model's own default, or else wrong, as for M-RoPE. Other positions may be meant.
            is_plain = (positions == torch.arange(len(span.columns), device=positions.device)).all()
            inputs |= {} if is_plain and not call.has_embeddings else {name: positions}
        elif name == "attention_mask" and len(shape) == 4:
            inputs[name] = value.expand(rows, -1, -1, -1)[row][:, :, span.columns][..., span.columns]
        elif name.endswith("token_type_ids") or (shape[:2] == (rows, width) and not media_in({name: value})):
            inputs[name] = value[row, -width:][:, span.columns]
        elif not shape and not isinstance(value, list | tuple):
            inputs[name] = value
        elif _ABOUT_VIDEOS.search(name) or _ABOUT_IMAGES.search(name):
            groups[_kind_of(name)][name] = value
        elif len(value) == rows == len(spans):
            inputs[name] = value[row]
        else:
            raise CannotCheck(f"`{name}` cannot be split by row")
    for group in filter(None, groups.values()):
        inputs |= group if len(spans) == rows == 1 else _media_of(policy, group, spans, spans.index(span), rows)
    if torch.is_tensor(mask := inputs.get("attention_mask")) and mask.ndim == 2:
        inputs["attention_mask"] = torch.ones_like(mask) if span.complaint else mask.bool().to(mask.dtype)
    if "input_ids" in inputs and (image_id := token_id(policy.core.config, "image")) is not None:
        for name in [name for name in inputs if name.endswith("token_type_ids")]:
            inputs[name] = on_the_placeholders(inputs[name], inputs["input_ids"] == image_id)
    return ModelCall(call.module, inputs)


def opening_of(single: ModelCall, width: int) -> ModelCall:
    """Returns the call for a sample's first columns."""
    whole, cut = single.shape[1], {}
    for name, value in single.inputs.items():
        shape = tuple(getattr(value, "shape", ()))
        if name == "attention_mask" and len(shape) == 4:
            cut[name] = value[..., :width, :width]
        elif name.endswith("position_ids") and shape[-1:] == (whole,) and not _ABOUT_IMAGES.search(name):
            cut[name] = value[..., :width]
        elif shape[:2] == (1, whole) and not (
            media_in({name: value}) or are_tickets(value) or _ABOUT_SOUNDS.search(name)
        ):
            cut[name] = value[:, :width]
    return single.with_inputs(**cut)
