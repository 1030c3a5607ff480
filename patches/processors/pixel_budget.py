"""Qwen's processors keep their pixel budget twice, as `max_pixels` and as `size["longest_edge"]`.

Which of the two counts depends on the release, on the checkpoint, and on whether it was given to `from_pretrained`, set
later or passed in a call. The two are now kept equal, and the later one wins. Other families drop `max_pixels`.
"""

import copy
from collections.abc import Mapping
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fault, Wrap
from vlfix._engine.wrappers import attributes_set
from vlfix._seams import places
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.image_options import knows_pixel_bounds
from vlfix._seams.upstream import Trainer

_PART = "transformers.image_processing_base:ImageProcessingMixin"
_VIDEO_PART = "transformers.video_processing_utils:BaseVideoProcessor"
_PROCESSOR = "transformers.processing_utils:ProcessorMixin"
_EDGES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
_SETTLED = "_vlfix_bounds"
"""The attributes `min_pixels` and `max_pixels` when they last agreed with `size`."""


def _is_for_videos(part: Any) -> bool:
    return any(cls.__name__ == "BaseVideoProcessor" for cls in type(part).__mro__)


def _areas(size: Any) -> dict[str, int]:
    edges = {edge: size.get(edge) for edge in _EDGES.values()} if hasattr(size, "get") else {}
    return edges if all(edges.values()) else {}


def _has_a_budget(part: Any) -> bool:
    """Says whether its `size` bounds the area of one image or frame. That of Qwen3-VL's videos is for a whole clip."""
    is_a_grid = hasattr(part, "merge_size") and bool(_areas(getattr(part, "size", None)))
    return is_a_grid and (not _is_for_videos(part) or knows_pixel_bounds(type(part)))


def _bounds_in(options: Mapping[str, Any]) -> dict[str, int]:
    return {edge: options[name] for name, edge in _EDGES.items() if options.get(name) is not None}


def _set_the_budget(part: Any, areas: dict[str, int]) -> None:
    if areas != _areas(part.size):
        acted(__name__)
        part.size = dict(areas) if isinstance(part.size, dict) else type(part.size)(**areas)
    for name in [name for name, edge in _EDGES.items() if vars(part).get(name) not in (None, areas[edge])]:
        acted(__name__)
        setattr(part, name, areas[_EDGES[name]])
    vars(part)[_SETTLED] = _bounds_in(vars(part))


def _settle(part: Any) -> None:
    """Takes the bounds that have been set since the last time, and `size` for the others."""
    if _has_a_budget(part):
        changed = dict(_bounds_in(vars(part)).items() - vars(part).get(_SETTLED, {}).items())
        _set_the_budget(part, _areas(part.size) | changed)


def build_with_what_was_given(call: Call) -> object:
    cls, saved, given = call.args[0], call.get(call.parameters.names[1]), copy.copy(call.kwargs)
    asked = _areas(saved.get("size")) | _bounds_in(saved) | _areas(given.get("size")) | _bounds_in(given)
    # Some constructors write the bounds into the `size` that they get, which may be the caller's or the class's.
    if knows_pixel_bounds(cls) and isinstance(size := saved.get("size") or getattr(cls, "size", None), dict):
        call.set(call.parameters.names[1], {**saved, "size": dict(size)})
    if isinstance(given.get("size"), dict):
        call.set("size", dict(given["size"]))
    result = call.run()
    part: Any = result[0] if isinstance(result, tuple) else result
    if _has_a_budget(part):
        _set_the_budget(part, _areas(part.size) | asked)
    elif not _is_for_videos(part) and not knows_pixel_bounds(cls):
        if given.get("max_pixels") is not None:
            part.max_pixels = given["max_pixels"]
        elif leftover := _bounds_in(vars(part)):  # that of a checkpoint is no wish of the user's
            vars(part)[_SETTLED] = leftover
    return result


def _for_one_call(part: Any, options: Mapping[str, Any]) -> Any:
    """Returns a copy that has the call's budget as its own, or the part itself if the call gives none."""
    asked = _areas(options.get("size")) | _bounds_in(options) if _has_a_budget(part) else {}
    if asked:
        _settle(part := copy.copy(part))
        _set_the_budget(part, _areas(part.size) | asked)
    return part


def _without_bounds(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _EDGES}


def call_with_its_budget(call: Call) -> None:
    _settle(call.instance)
    if (part := _for_one_call(call.instance, call.kwargs)) is not call.instance:
        call.args[0], call.kwargs = part, _without_bounds(call.kwargs)
        call.kwargs.pop("size", None)


def pass_the_budget_on(call: Call) -> object:
    """A processor passes on only the keywords that it has listed for its image processor."""
    images, nested = vars(call.instance).get("image_processor"), call.kwargs.get("images_kwargs") or {}
    if (part := _for_one_call(images, call.kwargs | nested)) is not images:
        call.args[0] = copy.copy(call.instance)
        call.args[0].image_processor = part
        call.kwargs |= {"images_kwargs": _without_bounds(nested)} if nested else {}
    return call.run()


def save_the_budget(call: Call) -> object:
    _settle(call.instance)
    return {name: value for name, value in call.run().items() if name != _SETTLED}


def hand_down(call: Call, _: None) -> None:
    """A processor never reads these of its own attributes."""
    processor, name, value = call.args
    if name in (*_EDGES, "size") and value is not None and name not in (attributes_set(processor.__class__) or ()):
        images, videos = map(vars(processor).get, ("image_processor", "video_processor"))
        takes_it_too = videos is not None and _has_a_budget(videos)
        for part in filter(None, (images, videos if takes_it_too else None)):
            acted(__name__)
            setattr(part, name, value)


def _unmet_budget(part: Any, options: Mapping[str, Any]) -> int | None:
    """Returns the `max_pixels` that the user has asked for, if this image processor never gets to use it."""
    if part is None or _has_a_budget(part):
        return None
    asked = {**options, **(options.get("images_kwargs") or {})}.get("max_pixels")
    if asked is None and _bounds_in(vars(part)) != vars(part).get(_SETTLED):
        asked = vars(part).get("max_pixels")
    return asked if isinstance(asked, int) and not knows_pixel_bounds(type(part)) else None


def refuse_an_unmet_budget(call: Call, output: Any) -> object:
    part = vars(call.instance).get("image_processor")
    if (budget := _unmet_budget(part, call.kwargs)) is None or "pixel_values" not in output:
        return output
    import numpy
    from torch.utils._pytree import tree_leaves

    images = [call.get("images")] if hasattr(call.get("images"), "shape") else tree_leaves(call.get("images"))
    count = sum(len(image) if getattr(image, "ndim", 0) == 4 else 1 for image in images)
    values = sum(int(numpy.prod(numpy.shape(each))) for each in tree_leaves(output["pixel_values"]))
    if (pixels := values // (3 * count * (getattr(part, "temporal_patch_size", None) or 1))) > budget:
        names = [name for name in part.to_dict() if name in ("size", "do_image_splitting") or name.startswith("max_")]
        raise ValueError(
            f"vlfix: {type(part).__name__} does not take max_pixels={budget}, and gives the model {pixels} pixels for "
            f"an image. Set its own {', '.join(name for name in names if name != 'max_pixels')} instead. (pixel-budget)"
        )
    return output


def _has_a_budget_astray(trainer: Trainer, _: object) -> bool:
    processor = Subject.of(trainer).processor
    part = getattr(processor, "image_processor", None)
    given = _bounds_in(vars(part)) | _bounds_in(vars(processor)) if part is not None else {}
    return not given.items() <= _areas(getattr(part, "size", None)).items()


FAULT = Fault(
    id="pixel-budget",
    kind="wrong",
    trigger="Giving a processor max_pixels, min_pixels or a size.",
    setting="max_pixels",
    effect="The processor ignores a pixel budget, or loses it when saved, and the model trains on other sizes.",
    remedy="The latest setting counts and is saved. A budget that a processor cannot take, and exceeds, is refused.",
    affects={"transformers": ">=4.49"},
    harms=Subject.sees_images,
    stock_runs=(),
    evidence=_has_a_budget_astray,
    errors=["preprocess() got an unexpected keyword argument 'max_pixels'"],
    upstream=["https://github.com/huggingface/transformers/issues/41955"],
    fixes=[
        *(
            Wrap(f"{owner}.from_dict", around=build_with_what_was_given, only_on=releases)
            for owner, releases in ((_PART, {}), (_VIDEO_PART, {"transformers": ">=4.52"}))
        ),
        EachClass("to_dict", target=_PART, around=save_the_budget),
        EachClass("__call__", target=_PART, prepare=call_with_its_budget, place=places.AtProcessor.PIXEL_BUDGET),
        Wrap(f"{_PROCESSOR}.__setattr__", after=hand_down, place=places.AtProcessor.PIXEL_BUDGET),
        EachClass(
            "__call__",
            target=_PROCESSOR,
            around=pass_the_budget_on,
            after=refuse_an_unmet_budget,
            place=places.AtProcessor.PIXEL_BUDGET,
        ),
    ],
)
