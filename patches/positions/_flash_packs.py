"""Hands flash attention a pack's lengths, and fixes the towers of 4.53.0, which pack their images."""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Wrap
from vlfix._seams import places
from vlfix._seams.attention import FLASH_FORWARD, as_a_pack
from vlfix._seams.models import names_used, takes
from vlfix.patches.positions._packs import additive


def split_samples(call: Call) -> object:
    """Turns a pack into one row with restarting positions, which is how flash attention takes it."""
    mask = call.get("attention_mask")
    if getattr(mask, "ndim", 0) != 4 or mask.is_floating_point() or mask.element_size() != 8:
        return call.run()
    real = mask[:, 0, 0] >= 0
    query, text = call.get("query_states"), mask[:, 0, 0][real]
    for name in ("query_states", "key_states", "value_states"):
        call.set(name, call.get(name)[real][None])
    call.set("attention_mask", None)
    call.set("query_length", len(text))
    call.set("position_ids", text[None])
    if call.accepts("cu_seq_lens_q"):
        import torch

        for name, value in as_a_pack(torch.cat([(text == 0).nonzero()[:, 0], text.new_tensor([len(text)])])).items():
            call.set(name, value)
    output = call.run()
    return output.new_zeros(query.shape).index_put((real,), output.view(-1, *query.shape[2:]))


def prepare_tower(call: Call) -> None:
    """Sets `is_causal`, which flash attention reads and 4.53.0's towers lack."""
    if "flash" in call.instance.config._attn_implementation:
        acted("packed-samples", bool(getattr(call.instance, "is_causal", True)))
        call.instance.is_causal = False


def pass_on_lengths(call: Call) -> None:
    """Passes the image lengths to flash attention, which 4.53.0's GLM-4V tower does not do."""
    if "flash" in call.instance.config._attn_implementation:
        call.set("cu_seqlens_q", call.get("cu_seqlens"))


def split_images(call: Call) -> None:
    """Gives flash attention a tower's images as a pack."""
    # 4.53.0's towers hand flash attention a dense mask, and their image lengths under names that it ignores.
    if (edges := call.kwargs.pop("cu_seqlens_q", None)) is None:
        return
    import torch

    text = torch.cat([torch.arange(length, device=edges.device) for length in edges.diff().tolist()])
    acted("packed-samples", len(edges) > 2)
    call.set("attention_mask", text[None, None, None])


def add_the_mask(call: Call) -> None:
    """Turns a boolean mask into an additive one."""
    # 4.53.0's GLM-4V tower adds a boolean mask to its scores, so that a batch's images see each other.
    mask, query = call.get("attention_mask"), call.get("query")
    if mask is not None and not mask.is_floating_point():
        acted("packed-samples")
        call.set("attention_mask", additive(mask, query.dtype))


def _is_tower_attention(cls: type) -> bool:
    return takes(cls, "forward", "cu_seqlens", "kwargs") and "attention_interface" in names_used(cls, "forward")


def _keeps_lengths(cls: type) -> bool:
    return _is_tower_attention(cls) and "max_seqlen" not in names_used(cls, "forward")


_ONLY_4_53_0 = {"transformers": ">=4.53,<4.53.1"}
FLASH_FIXES = [
    Wrap(
        FLASH_FORWARD,
        around=split_samples,
        place=places.Flash.PACKS,
        needs=("query_states", "attention_mask", "query_length", "position_ids"),
    ),
    Wrap(FLASH_FORWARD, prepare=split_images, only_on=_ONLY_4_53_0),
    EachClass(
        "forward",
        where=_is_tower_attention,
        expects={"qwen2_vl.VisionAttention": ">=4.53"},
        prepare=prepare_tower,
        place=places.Forward.FLASH_TOWER,
        only_on=_ONLY_4_53_0,
    ),
    EachClass(
        "forward",
        where=_keeps_lengths,
        expects={"glm4v.Glm4vVisionAttention": ">=4.53"},
        prepare=pass_on_lengths,
        place=places.Forward.FLASH_TOWER,
        only_on=_ONLY_4_53_0,
    ),
    Wrap(
        "transformers.models.glm4v.modeling_glm4v:eager_attention_forward", prepare=add_the_mask, only_on=_ONLY_4_53_0
    ),
]
