"""MiniMax-M3's tower lays all of a batch's images end to end, and lets them attend to each other."""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fault
from vlfix._seams import places
from vlfix._seams.attention import uses_flash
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
        edges, longest = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int(), int(lengths.max())
        call.kwargs |= {
            "cu_seq_lens_q": edges,
            "cu_seq_lens_k": edges,
            "max_length_q": longest,
            "max_length_k": longest,
        }
    else:
        owner = torch.repeat_interleave(lengths)
        mask = hidden.new_zeros(len(owner), len(owner)).masked_fill_(
            owner[:, None] != owner, torch.finfo(hidden.dtype).min
        )
        call.set("attention_mask", mask[None, None])


def _lacks_boundaries(cls: type, name: str) -> bool:
    return is_built_in(cls) and cls.__name__ == name and "cu_seqlens" not in names_used(cls, "forward")


def give_flash_the_images_lengths(call: Call) -> None:
    """Pixtral hands flash attention each patch's row and column, which it reads as the positions of a pack."""
    cells = call.get("position_ids")
    if getattr(cells, "ndim", 0) != 2 or cells.shape[1] != 2 or not uses_flash(call.instance.config):
        return
    import torch

    acted(__name__)
    starts = (cells == 0).all(1).nonzero()[:, 0]
    edges = torch.cat([starts, starts.new_tensor([len(cells)])]).int().to(call.get("hidden_states").device)
    del call.kwargs["position_ids"]
    for side in "qk":
        call.kwargs |= {f"cu_seq_lens_{side}": edges, f"max_length_{side}": int(edges.diff().max())}


FAULT = Fault(
    id="tower-attention",
    kind="wrong",
    trigger="Giving MiniMax-M3 more than one image in a batch, or loading Mistral 3 with flash attention.",
    effect="In the tower, an image sees the other images of its batch, or only a part of itself.",
    remedy="Attention stays inside each image.",
    affects={"transformers": ">=5.10,<5.27"},
    fixes=[
        EachClass(
            "forward",
            where=lambda cls: cls.__name__ == "PixtralAttention" and is_built_in(cls),
            prepare=give_flash_the_images_lengths,
            place=places.Forward.TOWER_MASK,
            only_on={"transformers": ">=5,<5.21"},
        ),
        EachClass(
            "forward",
            where=lambda cls: _lacks_boundaries(cls, "MiniMaxM3VLVisionModel"),
            expects={"minimax_m3_vl.MiniMaxM3VLVisionModel": "<5.18"},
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
