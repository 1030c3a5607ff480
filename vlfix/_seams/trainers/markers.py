"""The tokens that a rollout with images must never sample."""

from vlfix._seams.models import submodules, takes, token_id
from vlfix._seams.trainers.parts import bare_model
from vlfix._seams.upstream import Trainer


def markers_of(trainer: Trainer) -> list[int]:
    kinds = ["image", "video"]
    # Without token types, get_rope_index reads the token after each opening marker, even past the end.
    classes = {type(module) for module in submodules(trainer.model)}
    if any(takes(cls, "get_rope_index") and not takes(cls, "get_rope_index", "mm_token_type_ids") for cls in classes):
        kinds.append("vision_start")
    config = bare_model(trainer).config
    vocabulary = getattr(getattr(config, "text_config", None) or config, "vocab_size", float("inf"))
    return [marker for kind in kinds if (marker := token_id(config, kind)) is not None and marker < vocabulary]
