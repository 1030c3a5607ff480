"""Qwen2-VL looks for a video's place among the image tokens, and so rejects every video."""

from vlfix._call import Call
from vlfix._fault import Fault, Wrap

from ._mergers import scatter_checked


def merge_video_first(call: Call) -> None:
    model, ids, pixels = call.instance, call.get("input_ids"), call.get("pixel_values_videos")
    if pixels is None or ids is None:
        return
    import torch

    embeddings = call.get("inputs_embeds")
    embeddings = model.get_input_embeddings()(ids) if embeddings is None else embeddings
    features = torch.cat(model.get_video_features(pixels, call.get("video_grid_thw")))
    call.set("inputs_embeds", scatter_checked(embeddings, ids == model.config.video_token_id, features))
    call.set("pixel_values_videos", None)


FAULT = Fault(
    id="video-token-count",
    effect="Qwen2-VL rejects every video.",
    remedy="Video features go to the video tokens.",
    affects={"transformers": ">=4.54,<4.55"},
    errors=["Video features and video tokens do not match: tokens: 0, features 4"],
    fixes=[
        Wrap(
            "transformers.models.qwen2_vl.modeling_qwen2_vl:Qwen2VLModel.forward",
            before=merge_video_first,
            needs=("pixel_values_videos", "inputs_embeds"),
        )
    ],
    probe="positions:video_as_image",
)
