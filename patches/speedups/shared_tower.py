"""The vision tower encodes an image once for every completion, in the rollout and again in the loss.

It now runs the distinct images, or tiles. The leading axis of each of its outputs is proportional to its input's, so
the results can be dealt out without knowing what they are.
"""

import dataclasses

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.disabled import disable
from vlfix._engine.records import EachClass, Fault, Wrap
from vlfix._seams import places, sharing
from vlfix._seams.generate import GENERATE
from vlfix._seams.models import class_of, is_built_in, submodules
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.parts import sees_images
from vlfix._seams.upstream import Tensor
from vlfix.patches.speedups import _checksums
from vlfix.patches.speedups._repeats import Repeats, hazard

ID = "shared-tower"
# The census takes a step of every VLM that is built on one of these. None mixes one image with another.
_PROVED = """CLIPVisionModel Gemma4VisionModel Glm4vVisionModel Idefics2VisionTransformer Idefics3VisionTransformer
InternVLVisionModel Qwen2_5_VisionTransformerPretrainedModel Qwen2VisionTransformerPretrainedModel
Qwen3_5MoeVisionModel Qwen3_5VisionModel Qwen3VLMoeVisionModel Qwen3VLVisionModel SiglipVisionModel
SmolVLMVisionTransformer""".split()  # noqa: SIM905


def _is_tower(cls: type) -> bool:
    return is_built_in(cls) and cls.__name__ in _PROVED


def say_if_unproved(call: Call) -> object:
    scope = sharing.current()
    has_images = scope and scope.trainer and sees_images(scope.trainer)
    if scope and scope.model and has_images and not any(map(_is_tower, set(map(class_of, submodules(scope.model))))):
        disable(ID, "this model's vision tower is not proved")
    return call.run()


def _spread(output: object, repeats: Repeats, sizes: list[int]) -> object:
    import torch

    if torch.is_tensor(output):
        return repeats.spread(output, [size * len(output) // sum(sizes) for size in sizes])
    if dataclasses.is_dataclass(output):
        for name, value in list(output.items()):  # type: ignore[union-attr]
            output[name] = _spread(value, repeats, sizes)  # type: ignore[index]
        return output
    return (
        type(output)(_spread(item, repeats, sizes) for item in output) if isinstance(output, tuple | list) else output
    )


def _described(pixels: Tensor, others: dict[str, Tensor]) -> list[list[int]]:
    """Reads each image's checksum, its number of entries in `pixels`, and its share of the output, all at once."""
    import torch

    grids, cells = others.get("grid_thw"), others.get("pixel_position_ids")
    sizes = pixels.new_ones(len(pixels), dtype=torch.long) if grids is None else grids.prod(-1).long()
    keys = _checksums.joined([_checksums.of_runs(pixels, sizes), *map(_checksums.of_entries, others.values())])
    shares = sizes if cells is None else (cells != -1).all(-1).sum(1)  # Gemma 4 drops its padding
    return torch.stack([keys, sizes, shares.to(sizes.device)]).tolist()


def encode_distinct_images(call: Call) -> object:
    import torch

    if (scope := sharing.current()) is None or scope.model is None or scope.has_distinct_prompts:
        return call.run()
    tensors = {name: value for name, value in call.by_name().items() if torch.is_tensor(value)}
    name = call.parameters.names[1]
    pixels, grids = tensors.pop(name, None), tensors.get("grid_thw")
    if (
        pixels is None
        or pixels.requires_grad
        or tensors.keys() - {"grid_thw", "patch_attention_mask", "pixel_position_ids"}
    ):
        disable(ID, "the tower gets inputs that are not proved")
        return call.run()
    scope.count("images", len(pixels if grids is None else grids))
    if len(pixels if grids is None else grids) < 2:
        return call.run()
    keys, sizes, shares = _described(pixels, tensors)
    if sum(sizes) != len(pixels) or not (repeats := Repeats(keys)):
        return call.run()
    images = pixels.split(sizes)
    if reason := hazard(call.instance, scope.model, scope.trainer):
        disable(ID, reason)
        return call.run()
    acted(__name__)
    scope.shared.add(ID)
    scope.count("images", spared=len(keys) - len(repeats.distinct))
    call.set(name, torch.cat([images[place] for place in repeats.distinct]))
    for name, value in tensors.items():
        call.set(name, value.index_select(0, _checksums.on_device(repeats.distinct, value.device)))
    return _spread(call.run(), repeats, [shares[place] for place in repeats.distinct])


FAULT = Fault(
    id=ID,
    kind="speed-up",
    trigger="Sampling or scoring several completions of a prompt with an image.",
    effect="The vision tower encodes an image once for each completion.",
    remedy="Each distinct image of a batch is encoded once.",
    affects=sharing.RELEASES,
    requires=sharing.REQUIRES,
    trainers=sharing.TRAINERS,
    fixes=[
        *sharing.FOLLOW,
        Wrap(GENERATE, around=say_if_unproved, place=places.Generate.SHARED_TOWER),
        AtTrainer("scoring", around=say_if_unproved, place=places.Scoring.SHARED_TOWER),
        EachClass(
            "forward",
            where=_is_tower,
            around=encode_distinct_images,
            place=places.Forward.SHARED_TOWER,
            expects={"siglip.SiglipVisionModel": ">=4.53"},
        ),
    ],
)
