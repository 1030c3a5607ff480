"""TRL pads ids on the left, but takes token types from a processor call that pads on the processor's own side.

The loss then looks for the image in the wrong place. The policy and the reference share the error, so KL reads 0.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault
from vlfix._engine.releases import matches
from vlfix._engine.stack import detect, is_loaded_within
from vlfix._seams import errors, places
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.batch_forms import form_of
from vlfix._seams.trainers.encodings import PER_TOKEN, token_fields, token_rows
from vlfix._seams.trainers.parts import bare_model
from vlfix._seams.trainers.rollout import Rollout, at_processor


def pad_left(rollout: Rollout, call: Call) -> object:
    is_on_the_right = call.instance.tokenizer.padding_side == "right" and "padding_side" not in call.kwargs
    if call.get("padding"):
        call.kwargs.setdefault("padding_side", "left")
    try:
        output = call.run()
        if call.get("padding") and is_on_the_right and Subject(bare_model(rollout.trainer)).takes("token_type_ids"):
            # TRL 1.21 works the token types out from its own ids.
            is_read = form_of(rollout.trainer).keeps_the_processors_tensors
            acted(__name__, earns_credit=is_read and any(not mask[0] for mask in output.get("attention_mask", ())))
        return output
    except ValueError as error:
        if call.get("padding") or call.get("return_tensors") or "inhomogeneous shape" not in str(error):
            raise
        # Older processors work out token types on a rectangle, and newer trainers ask them for unpadded rows.
        call.set("padding", True)
        output = call.run()
        if any("token" in name and name not in PER_TOKEN for name in output):  # the trainer would lose it in silence
            raise
    acted(__name__)
    output.update(token_fields(token_rows(output), pad_id=None, as_tensors=False))
    return output


def _has_types_on_the_wrong_side(subject: Subject) -> bool:
    if not subject.gets_token_types():
        return False
    if is_loaded_within("trl", ">=0.29.1"):
        subject.encoder.run(subject.unequal_rows(), is_padded=False)  # a processor that needs a rectangle raises
    is_on_the_right = subject.tokenizer is None or subject.tokenizer.padding_side == "right"
    return is_on_the_right and not matches({"trl": ">=1.21"}, detect())


FAULT = Fault(
    id="token-type-padding",
    kind="wrong",
    trigger="Training with a processor that pads on the right.",
    setting="right padding",
    effect="With a processor that pads on the right, the loss misplaces the image, while the logged KL reads 0.",
    remedy="The trainer's processor calls all pad on the left.",
    affects={"trl": ">=0.24"},
    harms=_has_types_on_the_wrong_side,
    errors=[
        ErrorPattern(
            "shape mismatch: value tensor of shape [3, 42] cannot be broadcast to indexing result of shape [3, 44]",
            inside=errors.IN_POSITIONS,
            near=["compute_3d_position_ids", "_prepare_position_ids_for_generation"],
            sizes=lambda axes, *_: axes == 3,
        ),
        ErrorPattern(
            "setting an array element with a sequence. The requested array has an inhomogeneous shape",
            inside=["_tokenize_prompts", "apply_chat_template"],
        ),
    ],
    upstream=["https://github.com/huggingface/trl/issues/5785"],
    fixes=[*at_processor("__call__", pad_left, places.AtProcessor.LEFT_PADDING)],
)
