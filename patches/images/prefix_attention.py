"""PaliGemma's prompt attends both ways, and TRL gives the completion the prompt's token type, or gives no types.

Each scored token then sees the ones that follow it.
"""

from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, ErrorPattern, Fault
from vlfix._seams import places
from vlfix._seams.models import names_used
from vlfix._seams.trainers.continuation import has_two_way_prefix
from vlfix._seams.trainers.media_route import media_route
from vlfix._seams.trainers.redeeming import FROM_THE_PROCESSOR
from vlfix._seams.trainers.rollout import Rollout


def has_a_prefix(rollout: Rollout) -> bool:
    return "image" in rollout.kinds and has_two_way_prefix(rollout.trainer.processing_class)


def pass_dummy_labels(call: Call) -> None:
    """Passes the ids as labels."""
    # Before 5.0, PaliGemmaModel uses `token_type_ids` only if labels are given. It computes no loss from them.
    if (
        hasattr(call.get("token_type_ids"), FROM_THE_PROCESSOR)
        and call.get("labels") is None
        and call.get("past_key_values") is None
    ):
        call.set("labels", call.get("input_ids"))


def _waits_for_labels(cls: type) -> bool:
    return {"is_training", "labels", "token_type_ids"} <= (names := names_used(cls, "forward")) and "loss" not in names


FAULT = Fault(
    id="prefix-attention",
    kind="wrong",
    trigger="Training PaliGemma.",
    effect="In PaliGemma's loss, each token of a completion sees the tokens after it.",
    remedy="A completion gets the suffix's token type.",
    affects={"trl": ">=0.20"},
    harms=lambda subject: subject.is_built_on("paligemma") or has_two_way_prefix(subject.processor),
    errors=[
        "TypeError: PaliGemmaForConditionalGeneration(",  # the model is printed, and then that it got `labels` twice
        ErrorPattern(
            "setting an array element with a sequence. The requested array has an inhomogeneous shape",
            inside=["_tokenize_prompts", "apply_chat_template"],
            near=["processing_paligemma.py"],
        ),
        ErrorPattern(
            "setting an array element with a sequence. The requested array has an inhomogeneous shape",
            inside=["_generate_single_turn"],
            needs_a_traceback=True,
        ),
    ],
    fixes=[
        *media_route(has_a_prefix, place=places.AtRollout.TWO_WAY_PREFIX),
        EachClass(
            "forward",
            where=_waits_for_labels,
            expects={"paligemma.PaliGemmaModel": "<5"},
            prepare=pass_dummy_labels,
            place=places.Forward.PREFIX_LABELS,
        ),
    ],
)
