"""A rank that finishes its rollout early crashes while it waits for the others.

Under ZeRO-3 and FSDP every rank must keep running forwards until the last one is done. A finished rank goes on
growing its mask, positions and cache, but not its ids. Here its ids grow too; what it computes is thrown away.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, ErrorPattern, Fault, Wrap
from vlfix._seams import errors, places
from vlfix._seams.context import context
from vlfix._seams.generate import GENERATE, MIXIN, PREPARE_INPUTS
from vlfix._seams.models import cache_of
from vlfix._seams.trainers.specs import SEVERAL_RANKS


def forget_afterwards(call: Call) -> object:
    with context.having(finished_model=None, mask_lead=None):
        return call.run()


def note_finish(call: Call) -> None:
    if call.get("synced_gpus") and call.get("this_peer_finished"):  # stock reads this flag on the host too
        context.finished_model = call.instance


def grow_ids(call: Call) -> None:
    if context.finished_model is not call.instance:
        return
    import torch

    ids, mask = call.get("input_ids"), call.get("attention_mask")
    if not torch.is_tensor(ids) or not torch.is_tensor(mask) or mask.ndim != 2:
        return
    cache = cache_of(call)
    cached = cache.get_seq_length() if hasattr(cache, "get_seq_length") else 0
    if isinstance(cached, int) and cached >= mask.shape[1]:  # 4.45 lets the cache alone grow
        acted(__name__)
        call.set("attention_mask", torch.nn.functional.pad(mask, (0, cached + 1 - mask.shape[1]), value=1))
        return
    lead = mask.shape[1] - ids.shape[1]
    if context.mask_lead is None:
        context.mask_lead = lead
    if lead > context.mask_lead:
        acted(__name__)
        call.set("input_ids", torch.cat([ids, ids[:, -1:].repeat_interleave(lead - context.mask_lead, 1)], 1))


FAULT = Fault(
    id="rollout-uneven-ranks",
    kind="crash",
    trigger="Generating under ZeRO-3 or FSDP, when one rank finishes first.",
    setting="ZeRO-3 or FSDP",
    effect="Under ZeRO-3 or FSDP, a rank whose rollout ends first crashes.",
    remedy="A finished rank's ids keep pace with its mask.",
    affects={"transformers": ">=4.45"},
    errors=[
        ErrorPattern(
            errors.MASK_SHAPE,
            inside=errors.IN_POSITIONS + errors.IN_A_ROLLOUT,
            near=errors.IN_A_ROLLOUT,
            sizes=lambda mask, _, ids, __: mask == ids + 1,
        ),
        ErrorPattern(
            "The size of tensor a (18) must match the size of tensor b (19) at non-singleton dimension 3",
            inside=errors.IN_A_ROLLOUT,
            sizes=lambda ids, mask, _: mask == ids + 1 > 8,
        ),
        ErrorPattern(
            "The size of tensor a (12) must match the size of tensor b (11) at non-singleton dimension 3",
            inside=["modeling_mllama.py"],
            near=errors.IN_A_ROLLOUT,
            needs_a_traceback=True,
            sizes=lambda mask, ids, _: mask == ids + 1,
        ),
        ErrorPattern(
            errors.OUT_OF_BOUNDS,
            inside=["prepare_inputs_for_generation"],
            needs_a_traceback=True,
            sizes=lambda index, _, size: index == size,
        ),
    ],
    upstream=["https://github.com/EvolvingLMMs-Lab/open-r1-multimodal/issues/8"],
    feature=SEVERAL_RANKS,
    fixes=[
        Wrap(GENERATE, around=forget_afterwards, place=places.Generate.FINISHED_RANK),
        Wrap(f"{MIXIN}._has_unfinished_sequences", check=note_finish, needs=("this_peer_finished", "synced_gpus")),
        EachClass(PREPARE_INPUTS, prepare=grow_ids),
    ],
)
