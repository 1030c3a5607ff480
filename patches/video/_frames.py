"""Takes a clip's frames, and resizes them, by the video processor's own code and the clip's own options."""

import copy
import functools
import inspect
from collections.abc import Mapping
from typing import Any

from vlfix._seams.trainers.clips import Clip, Sampler
from vlfix._seams.trainers.image_options import knows_pixel_bounds
from vlfix.patches.video._options import LIMITS, RATES, SIZES, Unhonoured


def _sample(part: Any, settings: Mapping[str, Any], asked: Mapping[str, Any], metadata: Any, **_: object) -> Any:
    try:
        return part.sample_frames(metadata=metadata, **{**settings, **asked})
    except ValueError:
        others = dict.fromkeys(name for name in RATES if name not in asked and settings.get(name) is not None)
        if len(others) != 1:
            raise
    # Most processors take only one of the two, and the other is a default that this clip has replaced.
    vars(part := copy.copy(part)).update(others)
    return part.sample_frames(metadata=metadata, **{**settings, **asked, **others})


def _sampler(part: Any, clip: Clip, given: Mapping[str, Any]) -> Sampler | None:
    """`given` are the keywords of the call, which count least."""
    settings = {name: getattr(part, name, None) for name in part.valid_kwargs.__annotations__} | dict(given)
    asked = {name: clip.options[name] for name in (*RATES, *LIMITS) if name in clip.options}
    takes = {*inspect.signature(part.sample_frames).parameters, *(name for name in LIMITS if hasattr(part, name))}
    if refused := [name for name in asked if name not in takes]:
        raise Unhonoured(f"{type(part).__name__} cannot sample by `{refused[0]}`")
    if not clip.options.get("do_sample_frames", asked.keys() & RATES or settings.get("do_sample_frames")):
        if asked.keys() & LIMITS:
            raise Unhonoured("`min_frames` and `max_frames` limit the frames that `fps` takes, so give that too")
        return None
    vars(part := copy.copy(part)).update({name: asked[name] for name in LIMITS if name in asked})
    left_out = ("video_metadata", "do_sample_frames", "device", "input_data_format")
    return functools.partial(_sample, part, {name: settings[name] for name in settings if name not in left_out}, asked)


def _in_memory(part: Any, clip: Clip, sampler: Sampler | None) -> tuple[Any, Any]:
    rate = clip.options.get("sample_fps")
    stated = rate and [
        {"total_num_frames": len(clip.source), "fps": rate, "duration": len(clip.source) / rate}
        | {"frames_indices": list(range(len(clip.source)))}
    ]
    options = {"video_metadata": stated, "do_sample_frames": sampler is not None, "sample_indices_fn": sampler}
    (frames,), (metadata,) = part._decode_and_sample_videos([clip.source], **options)
    return frames, metadata


def frames_of(part: Any, clip: Clip, given: Mapping[str, Any]) -> tuple[Any, Any]:
    """Returns them as a tensor, with the colours first, and their metadata."""
    import torch

    sampler = _sampler(part, clip, given)
    frames, metadata = clip.decode(part, sampler) if clip.is_a_file else _in_memory(part, clip, sampler)
    clip.note_the_rate(metadata)
    frames = frames if torch.is_tensor(frames) else torch.from_numpy(frames)
    has_colours_last = frames.shape[-1] in (1, 3, 4) and frames.shape[1] not in (1, 3)
    return frames.permute(0, 3, 1, 2).contiguous() if has_colours_last else frames, metadata


def size_for(part: Any, clip: Clip, frames: int) -> dict[str, int] | None:
    """Returns the `size` that the clip's options ask for. As in Qwen's examples, `max_pixels` is for each frame."""
    if not (asked := {name: clip.options[name] for name in SIZES if name in clip.options}):
        return None
    size = {edge: length for edge, length in dict(asked.pop("size", part.size)).items() if length}
    is_an_area = hasattr(part, "merge_size") and size.keys() == {"shortest_edge", "longest_edge"}
    is_for_a_frame = knows_pixel_bounds(type(part))
    if refused := [name for name in asked if not is_an_area or (name == "total_pixels" and is_for_a_frame)]:
        raise Unhonoured(f"{type(part).__name__} takes no `{refused[0]}`. Give it a `size`")
    times = 1 if is_for_a_frame else frames
    if most := [asked[name] * factor for name, factor in (("max_pixels", times), ("total_pixels", 1)) if name in asked]:
        size["longest_edge"], size["shortest_edge"] = min(most), min(size["shortest_edge"], *most)
    return size | {"shortest_edge": asked["min_pixels"] * times} if "min_pixels" in asked else size
