"""Qwen3-VL joins the images' and the videos' deepstack features on the tower's device, by a mask on the embeddings'."""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, ErrorPattern, Fault
from vlfix._seams import places
from vlfix._seams.models import names_used
from vlfix._seams.subject import having
from vlfix._seams.upstream import Tensor


def _joins_them(cls: type) -> bool:
    return "image_mask_joint" in names_used(cls, "forward")


def beside_the_embeddings(call: Call, features: Any) -> object:
    import torch
    from torch.utils._pytree import tree_map_only

    embeddings = call.instance.get_input_embeddings()
    device = getattr(vars(embeddings).get("_hf_hook"), "execution_device", None)
    if device is None:  # the model is not split
        return features

    def moved(tensor: Tensor) -> Tensor:
        acted(__name__, tensor.device != torch.device(device))
        return tensor.to(device)

    if isinstance(features, tuple):  # before transformers 5
        return features[0], tree_map_only(torch.Tensor, moved, features[1])
    features.deepstack_features = tree_map_only(torch.Tensor, moved, features.deepstack_features)
    return features


def move_the_given_features(call: Call) -> None:
    """`generate` encodes the media first, and accelerate then sends them to the model's first device."""
    for features in (call.get("mm_encoder_outputs") or call.get("mm_encoder_output") or {}).values():
        if getattr(features, "deepstack_features", None) is not None:
            beside_the_embeddings(call, features)


FAULT = Fault(
    id="deepstack-device",
    kind="crash",
    trigger="Giving Qwen3-VL images and videos in one batch, with its tower and its embeddings on two GPUs.",
    setting="device_map",
    effect="The forward pass crashes on tensors of two devices.",
    remedy="The tower's features for the text layers go to the device of the embeddings.",
    affects={"transformers": ">=4.57"},
    harms=having(_joins_them),
    stock_runs=(),
    requires=["video-positions"],
    errors=[
        ErrorPattern(
            "Expected all tensors to be on the same device",
            inside=["modeling_qwen3_vl.py:forward", "modeling_qwen3_vl_moe.py:forward"],
            needs_a_traceback=True,
        )
    ],
    fixes=[
        EachClass("forward", where=_joins_them, prepare=move_the_given_features, place=places.Forward.FEATURES_DEVICE),
        EachClass(
            "get_image_features", where=_joins_them, after=beside_the_embeddings
        ),  # the videos' come through it too
    ],
)
