"""An M-RoPE model keeps `rope_deltas` from its last batch, and takes a new sequence for that one's continuation."""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, ErrorPattern, Fault
from vlfix._seams import errors, places
from vlfix._seams.models import is_decoding
from vlfix._seams.rope_index import POSITION_MODELS, computes_positions


def forget_last_batch(call: Call) -> None:
    ids = call.get("input_ids")
    if call.get("position_ids") is not None or ids is None or getattr(call.instance, "rope_deltas", None) is None:
        return
    if not is_decoding(call, ids.shape[1]):
        acted(__name__)
        call.instance.rope_deltas = None


FAULT = Fault(
    id="stale-positions",
    kind="wrong",
    trigger="Running a forward after generate(), as GRPO does.",
    effect="After any earlier batch, an M-RoPE model's forward uses flat positions or crashes.",
    remedy="A forward that starts a new sequence forgets the last one's offsets.",
    affects={"transformers": ">=4.47,<4.49 or >=5.2,<5.4"},
    errors=[
        ErrorPattern(
            "mat1 and mat2 shapes cannot be multiplied (7x0 and 48x48)",
            inside=errors.IN_A_MODEL,
            sizes=lambda _, width, *__: width == 0,
        ),
        ErrorPattern(
            "Sizes of tensors must match except in dimension 3. Expected size 0 but got size 1",
            inside=["apply_rotary_pos_emb"],
            needs_a_traceback=True,
            sizes=lambda _, expected, __: expected == 0,
        ),
    ],
    upstream=["https://github.com/huggingface/transformers/issues/44873"],
    fixes=[
        EachClass(
            "forward",
            where=computes_positions,
            expects=POSITION_MODELS,
            prepare=forget_last_batch,
            place=places.Forward.STALE_OFFSETS,
        )
    ],
)
