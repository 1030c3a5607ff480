"""Under autocast the tower gives half-precision features, and some mergers assign them to fp32 embeddings uncast.

fp32 weights with `bf16=True` are GRPOConfig's defaults.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, ErrorPattern, Fault
from vlfix.patches.images._mergers import MERGERS, writes_into_the_embeddings


def cast_features(call: Call) -> None:
    features, embeddings = call.get("image_hidden_states"), call.get("inputs_embeds")
    if hasattr(features, "dtype") and hasattr(embeddings, "dtype") and features.dtype != embeddings.dtype:
        acted(__name__)
        call.set("image_hidden_states", features.to(embeddings.dtype))


FAULT = Fault(
    id="merger-dtype",
    kind="crash",
    trigger="Training fp32 weights with bf16=True.",
    setting="bf16",
    effect="In mixed precision with fp32 weights, SmolVLM and other models of the Idefics line crash on any image.",
    remedy="Image features take the dtype of the embeddings.",
    affects={"transformers": ">=4.45"},
    errors=[
        ErrorPattern(
            "Index put requires the source and destination dtypes match, got Float for the destination and BFloat16",
            inside=["inputs_merger", "modeling_idefics", "modeling_smolvlm"],
        )
    ],
    fixes=[EachClass("inputs_merger", where=writes_into_the_embeddings, expects=MERGERS, prepare=cast_features)],
)
