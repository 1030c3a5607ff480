"""MiniMax-M3's tower lays all of a batch's images end to end, and lets them attend to each other."""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, ErrorPattern, Fault
from vlfix._seams import places
from vlfix._seams.attention import as_a_pack, uses_flash
from vlfix._seams.models import is_built_in, names_used

_KEYWORD = "vlfix_image_lengths"


def note_the_lengths(call: Call) -> None:
    grids = next((value for name, value in call.by_name().items() if name.endswith("grid_thw")), None)
    if grids is not None and len(grids) > 1:
        call.kwargs[_KEYWORD] = grids.prod(1)


def keep_images_apart(call: Call) -> None:
    if (lengths := call.kwargs.pop(_KEYWORD, None)) is None or call.get("attention_mask") is not None:
        return
    import torch

    acted(__name__)
    hidden = call.get("hidden_states")
    lengths = lengths.to(hidden.device)
    if "flash" in str(call.instance.config._attn_implementation):
        call.kwargs |= as_a_pack(torch.nn.functional.pad(lengths.cumsum(0), (1, 0)))
    else:
        owner = torch.repeat_interleave(lengths)
        mask = hidden.new_zeros(len(owner), len(owner)).masked_fill_(
            owner[:, None] != owner, torch.finfo(hidden.dtype).min
        )
        call.set("attention_mask", mask[None, None])


def _lacks_boundaries(cls: type, name: str) -> bool:
    return is_built_in(cls) and cls.__name__ == name and "cu_seqlens" not in names_used(cls, "forward")


def give_flash_the_images_lengths(call: Call) -> None:
    """Pixtral hands flash attention each patch's place in its image, which that reads as the positions of a pack."""
    cells, hidden = call.get("position_ids"), call.get("hidden_states")
    is_per_patch = getattr(cells, "shape", None) in ((hidden.shape[1],), (hidden.shape[1], 2))
    if not is_per_patch or not uses_flash(call.instance.config):
        return
    import torch

    acted(__name__)
    starts = (cells.view(len(cells), -1) == 0).all(1).nonzero()[:, 0]
    call.set("attention_mask", None)  # under a Hub kernel's name, it has built a dense one
    call.kwargs |= as_a_pack(torch.cat([starts, starts.new_tensor([len(cells)])]).to(hidden.device))
    call.kwargs["position_ids"] = torch.arange(len(cells), device=hidden.device)[None]


FAULT = Fault(
    id="tower-attention",
    kind="wrong",
    trigger="Giving MiniMax-M3 more than one image in a batch, or loading Mistral 3 with flash attention.",
    setting_for=lambda subject: "flash attention" if subject.is_built_on("pixtral") else "",
    effect="In the tower, an image sees the other images of its batch, or only a part of itself.",
    remedy="Attention stays inside each image.",
    affects={"transformers": ">=4.53,<5.27"},
    requires=["flash-sinks"],
    errors=[
        ErrorPattern("IndexError: tuple index out of range", inside=["_is_packed_sequence"], needs_a_traceback=True),
        ErrorPattern("cu_seqlens must", inside=["modeling_pixtral.py"], needs_a_traceback=True),
    ],
    fixes=[
        EachClass(
            "forward",
            where=lambda cls: cls.__name__ == "PixtralAttention" and is_built_in(cls),
            prepare=give_flash_the_images_lengths,
            place=places.Forward.TOWER_MASK,
            only_on={"transformers": "<5.21"},
        ),
        EachClass(
            "forward",
            where=lambda cls: _lacks_boundaries(cls, "MiniMaxM3VLVisionModel"),
            expects={"minimax_m3_vl.MiniMaxM3VLVisionModel": ">=5.10,<5.18"},
            prepare=note_the_lengths,
            place=places.Forward.TOWER_MASK,
        ),
        EachClass(
            "forward",
            where=lambda cls: _lacks_boundaries(cls, "MiniMaxM3VLVisionAttention"),
            prepare=keep_images_apart,
            place=places.Forward.TOWER_MASK,
        ),
    ],
)
