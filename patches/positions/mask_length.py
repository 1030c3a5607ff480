"""`get_rope_index` takes a mask and ids of different lengths, and answers for the mask or fails inside an index.

Slicing one to fit would give positions for some other sequence, so the call is refused.
"""

from vlfix._engine.call import Call
from vlfix._engine.messages import warn
from vlfix._engine.records import EachClass, ErrorPattern, Fault
from vlfix._seams import errors
from vlfix._seams.models import is_built_in
from vlfix._seams.rope_index import POSITION_MODELS


def check_lengths(call: Call) -> None:
    ids, mask = call.get("input_ids"), call.get("attention_mask")
    # A prompt given as embeddings comes with no ids at all.
    if ids is not None and getattr(mask, "ndim", 0) == 2 and ids.shape[-1] not in (0, mask.shape[1]):
        complaint = (
            f"attention_mask has {mask.shape[1]} tokens a row, but input_ids has {ids.shape[-1]}. "
            "Positions need one mask entry for each id. Pass the whole sequence, or, to continue one, the KV cache "
            "that its earlier tokens went into."
        )
        if is_built_in(call.seam.owner):
            raise ValueError(f"vlfix: {complaint}")
        warn(complaint)  # a third-party method may fit the two together itself


def check_token_types(call: Call) -> None:
    ids, kinds = call.get("input_ids"), call.get("mm_token_type_ids")
    if ids is None or kinds is None or call.get("attention_mask") is None:  # stock indexes them with the mask
        return
    if kinds.shape[-1] < ids.shape[-1] and is_built_in(call.seam.owner):
        raise ValueError(
            f"vlfix: mm_token_type_ids has {kinds.shape[-1]} tokens a row, but input_ids has {ids.shape[-1]}. "
            "When you append tokens to a prompt, append a 0 to its token types for each."
        )


FAULT = Fault(
    id="mask-length",
    kind="guard",
    trigger="Passing an attention_mask that is longer or shorter than input_ids.",
    setting="a mask of your own",
    effect="A mask and ids of different lengths give wrong positions or a bare index error.",
    remedy="The call is refused, with both lengths.",
    affects={"transformers": ">=4.45"},
    errors=[ErrorPattern(errors.MASK_SHAPE, inside=errors.IN_POSITIONS, near=errors.IN_THE_LOSS)],
    upstream=["https://github.com/huggingface/transformers/issues/44805"],
    fixes=[
        EachClass("get_rope_index", check=check_lengths, expects=POSITION_MODELS),
        EachClass("get_rope_index", check=check_token_types, only_on={"transformers": ">=5.3"}),
    ],
)
