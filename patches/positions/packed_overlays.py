"""In a packed row, transformers asks a model's own mask functions about positions in place of columns.

Gemma3's function looks up which image a column belongs to, so every sample gets the first sample's images.
"""

import sys

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._seams.models import cache_of
from vlfix._seams.subject import built_on

_MASKS = "transformers.masking_utils"


def keep_samples_apart_by_column(call: Call) -> None:
    positions = call.get("position_ids")
    if call.get("or_mask_function") is None or positions is None:
        return
    if call.get("attention_mask") is not None or cache_of(call) is not None:  # then no pack is looked for
        return
    masks = sys.modules[_MASKS]
    samples = masks.find_packed_sequence_indices(positions.expand(len(call.get("inputs_embeds")), -1))
    if samples is not None:
        acted(__name__)
        apart, given = masks.packed_sequence_mask_function(samples), call.get("and_mask_function")
        call.set("and_mask_function", apart if given is None else masks.and_masks(given, apart))
        call.set("position_ids", None)


FAULT = Fault(
    id="packed-overlays",
    kind="wrong",
    trigger="Packing several samples with images into one row of Gemma3.",
    setting="packing",
    effect="In sliding layers, the later samples attend both ways in the wrong places.",
    remedy="Two-way attention follows each sample's own images.",
    affects={"transformers": ">=5.23"},
    harms=built_on("gemma3", "gemma4", "gemma4_unified", "t5gemma2"),
    stock_runs=(),
    fixes=[
        Wrap(
            f"{_MASKS}:{builder}",
            prepare=keep_samples_apart_by_column,
            needs=("inputs_embeds", "position_ids", "or_mask_function", "and_mask_function"),
        )
        for builder in ("create_causal_mask", "create_sliding_window_causal_mask")
    ],
)
