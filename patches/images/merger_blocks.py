"""SmolVLM's merger on 5.20 deals features out in blocks of the tower's patch size, and not of an image's tokens.

That goes through only where the one divides the other, which it does not in SmolVLM2-2.2B: 14 and 81.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import DECLINED, Fault, Wrap
from vlfix._seams import places
from vlfix._seams.subject import built_on


def merge_token_by_token(call: Call) -> object:
    model, ids, embeddings = call.instance, call.get("input_ids"), call.get("inputs_embeds")
    tower = model.config.vision_config
    tokens = (tower.image_size // tower.patch_size // model.config.scale_factor) ** 2
    if tokens % tower.patch_size == 0 or ids is None:
        return DECLINED
    acted(__name__)
    is_image = (ids == model.config.image_token_id)[..., None].to(embeddings.device)
    return embeddings.masked_scatter(is_image, call.get("image_hidden_states").to(embeddings))


FAULT = Fault(
    id="merger-blocks",
    kind="crash",
    trigger="Training a SmolVLM whose tokens for an image are no multiple of its patch size.",
    effect="Every forward with an image crashes.",
    remedy="Each feature goes to the next image token.",
    affects={"transformers": ">=5.20,<5.21"},
    harms=built_on("smolvlm"),
    errors=["At least one sample has <image> tokens not divisible by patch_size"],
    fixes=[
        Wrap(
            "transformers.models.smolvlm.modeling_smolvlm:SmolVLMModel.inputs_merger",
            replace=merge_token_by_token,
            place=places.Merger.BLOCKS,
            needs=("input_ids", "inputs_embeds", "image_hidden_states"),
        )
    ],
)
