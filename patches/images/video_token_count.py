"""A model looks for a video's place among the wrong tokens, and so rejects every video.

Qwen2-VL writes frames with the video token and looks for the image token. GLM-4V does the reverse.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fault, Wrap
from vlfix._engine.stack import is_loaded_within
from vlfix._seams import places
from vlfix._seams.rope_index import VIDEO, kinds_of
from vlfix.patches.images._mergers import scatter_checked


def merge_video_first(call: Call) -> None:
    model, ids, pixels = call.instance, call.get("input_ids"), call.get("pixel_values_videos")
    if pixels is None or ids is None:
        return
    import torch

    embeddings = call.get("inputs_embeds")
    embeddings = model.get_input_embeddings()(ids) if embeddings is None else embeddings
    features = torch.cat(model.get_video_features(pixels, call.get("video_grid_thw")))
    acted(__name__)
    call.set("inputs_embeds", scatter_checked(embeddings, ids == model.config.video_token_id, features))
    call.set("pixel_values_videos", None)


def mark_the_frames(call: Call) -> None:
    config, ids = call.instance.config, call.get("input_ids")
    if ids is not None and call.get("video_features") is not None:
        acted(__name__)
        call.set("input_ids", ids.masked_fill(kinds_of(config, ids) == VIDEO, config.video_token_id))


FAULT = Fault(
    id="video-token-count",
    kind="crash",
    trigger="Giving Qwen2-VL or GLM-4V a video.",
    setting="video",
    effect="Qwen2-VL or GLM-4V rejects every video.",
    remedy="Video features go to the tokens of the video's frames.",
    affects={"transformers": ">=4.54,<4.56"},
    harms=lambda subject: subject.is_built_on("qwen2_vl" if is_loaded_within("transformers", "<4.55") else "glm4v"),
    stock_runs=[{"trl": ">=0.25"}],
    errors=[
        "Video features and video tokens do not match: tokens: 0, features 4",
        "Videos features and video tokens do not match: tokens: 0, features 8",
    ],
    fixes=[
        Wrap(
            "transformers.models.qwen2_vl.modeling_qwen2_vl:Qwen2VLModel.forward",
            prepare=merge_video_first,
            place=places.Forward.VIDEO_EMBEDDINGS,
            needs=("pixel_values_videos", "inputs_embeds"),
            only_on={"transformers": ">=4.54,<4.55"},
        ),
        EachClass(
            "get_placeholder_mask",
            where=lambda cls: cls.__name__ == "Glm4vModel",
            expects={"glm4v.Glm4vModel": ">=4.55"},
            prepare=mark_the_frames,
            needs=("input_ids", "video_features"),
            only_on={"transformers": ">=4.55,<4.56"},
        ),
    ],
)
