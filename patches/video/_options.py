"""One rule for a video's options. The most specific count: a part's, a row's, the config's, and the processor's."""

from collections.abc import Mapping, Sequence
from typing import Any

RATES = ("fps", "num_frames")
LIMITS = ("min_frames", "max_frames")
SIZES = ("size", "min_pixels", "max_pixels", "total_pixels")
SAMPLING = (*RATES, *LIMITS, "do_sample_frames")
_SPELLINGS = {"nframes": "num_frames"}
_NOT_HONOURED = ("resized_height", "resized_width", "video_start", "video_end")
_NESTED = ("processor_kwargs", "videos_kwargs")
_NAMES = (*SAMPLING, *SIZES, *_SPELLINGS, *_NOT_HONOURED, "sample_fps")
Options = dict[str, Any]


class Unhonoured(ValueError):
    """Its text names the option, and says why."""


def given_in(place: Mapping[str, Any] | None) -> Options:
    """Returns the options of a part, or of some `chat_template_kwargs`. Arrow gives the others as None."""
    place = place if isinstance(place, Mapping) else {}
    found = {_SPELLINGS.get(name, name): place[name] for name in _NAMES if place.get(name) is not None}
    if isinstance(found.get("size"), Mapping):
        found["size"] = {edge: length for edge, length in found["size"].items() if length is not None}
    for name in _NESTED:
        found |= given_in(place[name]) if name in place else {}
    return found


def without_sampling(options: Mapping[str, Any]) -> Options:
    """Returns `chat_template_kwargs` without what is for videos alone."""
    left_out = {*_NAMES, "videos_kwargs"} - {"size", "min_pixels", "max_pixels"}
    kept = {name: value for name, value in options.items() if name not in left_out}
    nested = kept.get("processor_kwargs")
    return kept | {"processor_kwargs": without_sampling(nested)} if isinstance(nested, Mapping) else kept


def set_on(video_processor: Any) -> Options:
    """Returns the rates that differ from those of its class. A processor that samples only on request ignores them."""
    cls = type(video_processor)
    if getattr(cls, "do_sample_frames", False) and not video_processor.do_sample_frames:
        return {}
    configured = {name: getattr(video_processor, name, None) for name in RATES}
    configured = {name: value for name, value in configured.items() if value not in (None, getattr(cls, name, None))}
    return configured if len(configured) == 1 else {}


def merged(places: Sequence[Options]) -> Options:
    """Takes them from the least specific to the most. A rate or a size replaces those before it, in either form."""
    options: Options = {}
    for place in places:
        replaced = [*RATES, "do_sample_frames"] if place.keys() & RATES else []
        replaced += SIZES if "size" in place else []
        options = {name: value for name, value in options.items() if name not in replaced} | place
    if refused := [name for name in _NOT_HONOURED if name in options]:
        raise Unhonoured(f"`{refused[0]}` cannot be honoured. Cut or resize the clip first, or give it `max_pixels`")
    for name in [name for name in ("num_frames", *LIMITS, *SIZES[1:]) if name in options]:
        if isinstance(options[name], float) and options[name].is_integer():  # as a column with gaps stores it
            options[name] = int(options[name])
    for name in [name for name in (*RATES, *LIMITS, *SIZES[1:]) if name in options]:
        if not isinstance(options[name], float | int if name == "fps" else int) or options[name] <= 0:
            raise Unhonoured(f"`{name}` is {options[name]!r}. Give it a number above zero")
    return options
