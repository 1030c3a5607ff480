"""Random samples, and the packing property that the eager, sdpa and flash suites share."""

import torch
from hypothesis import strategies as st

from vlfix._lab.case import gap, relative_gap
from vlfix._lab.families import present
from vlfix._lab.models import backward, build, enable_checkpointing, logits
from vlfix._lab.samples import PER_TOKEN, ClipGrid, ImageGrid, packed, samples
from vlfix.patches.positions.packed_samples_probe import alone

PACKABLE = present("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "glm4v")
_side = st.integers(1, 3)
_pieces = st.one_of(
    st.integers(1, 5),
    st.builds(ImageGrid, _side, _side),
    st.builds(ClipGrid, st.integers(1, 4), _side, _side, st.sampled_from([0.125, 0.25, 0.5, 0.75, 1.0, 2.5])),
)
layouts = st.lists(st.lists(_pieces, min_size=1, max_size=3), min_size=1, max_size=4)
pack_options = st.fixed_dictionaries(
    {
        "position_rows": st.sampled_from([1, 3, 4]),
        "mask": st.sampled_from(["none", "ones", "left", "right"]),
        "checkpointing": st.booleans(),
        "use_cache": st.sampled_from([None, False]),
    }
)


def runnable(family, layouts):
    """GLM-4V writes videos with its image token, and its forward cannot take both in one batch."""
    if family != "glm4v" or not any(isinstance(piece, ClipGrid) for layout in layouts for piece in layout):
        return samples(family, *layouts)
    return samples(family, *[[2 if isinstance(piece, ImageGrid) else piece for piece in layout] for layout in layouts])


def check_pack(family, attention, layouts, position_rows, mask, checkpointing, use_cache):
    rows = runnable(family, layouts)
    reference = build(family, "eager" if attention == "eager" else "sdpa")
    right = alone(reference, rows)
    # Flat positions on one sample are the caller's own, and no pack.
    model, pack = build(family, attention), packed(rows, 3 if (len(rows), position_rows) == (1, 1) else position_rows)
    if checkpointing:
        enable_checkpointing(model)
    if mask != "none":
        pack["attention_mask"] = torch.ones_like(pack["input_ids"])
    margin = {"left": (2, 0), "right": (0, 3)}.get(mask, (0, 0))
    pack |= {name: torch.nn.functional.pad(pack[name], margin) for name in (*PER_TOKEN, "position_ids") if name in pack}
    found = logits(model, pack, use_cache=use_cache)[:, margin[0] :][:, : right.shape[1]]
    assert gap(found, right) < 1e-3
    assert relative_gap(backward(model, found), backward(reference, right)) < 1e-3
