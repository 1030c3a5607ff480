"""`inputs_merger` deals image features out to placeholders in order, without checking that they belong together.

When a row has lost placeholders, old releases give a bare shape error and newer ones hand its image to the next row.
"""

from typing import Any

from vlfix._call import Call
from vlfix._fault import EachClass, Fault

from ._merger_copies import is_plain_copy, scatter_when_compiling
from ._mergers import CAUSE, assert_in_graph, feature_count, is_compiling, is_merger, placeholders
from ._models import is_decoding, names_used, takes

_UNCOMPILED: dict[str, Any] = {}


def _compare_totals(call: Call, in_graph: bool = False) -> None:
    slots, features = placeholders(call.instance, call.get("input_ids")), call.get("image_hidden_states")
    features = call.get("image_features") if features is None else features
    if slots is None or slots.shape[-1] == 1 or not hasattr(features, "shape"):
        return
    found, wanted = slots.sum(), feature_count(features)
    if in_graph:
        assert_in_graph((found == wanted) | (found == 0))
    elif int(found) not in (wanted, 0):  # cached steps pass features and hold no placeholder
        raise ValueError(
            f"vlfix: the images give {wanted} features, but the rows hold {slots.sum(-1).tolist()} placeholders. "
            + CAUSE
        )


def check_totals(call: Call) -> None:
    """While compiling, a merger that would fail by itself is left to do so."""
    if not is_compiling():
        _compare_totals(call)


def check_totals_in_graph(call: Call) -> None:
    _compare_totals(call, in_graph=is_compiling())


def check_totals_between_graphs(call: Call) -> None:
    _UNCOMPILED["compare"](call)


def check_rows(call: Call) -> None:
    ids, pixels = call.get("input_ids"), call.get("pixel_values")
    # While compiling, the forward breaks its graph anyway, so this check would be a graph of its own.
    if ids is None or pixels is None or is_compiling() or is_decoding(call, ids.shape[1]):
        return
    slots = placeholders(call.instance, ids)
    if slots is None or getattr(pixels, "ndim", 0) != 5 or len(pixels) != len(slots):
        return
    found, tiles = slots.sum(1).tolist(), pixels.flatten(2).any(2).sum(1).tolist()  # all-zero tiles are padding
    all_found, all_tiles = sum(found), sum(tiles)
    if any(f * all_tiles != t * all_found or bool(f) != bool(t) for f, t in zip(found, tiles, strict=True)):
        raise ValueError(f"vlfix: the rows have {tiles} image tiles, but hold {found} placeholders. {CAUSE}")


def _is_folded(cls: type) -> bool:
    """The newest SmolVLM has folded the method into its `forward`."""
    is_tiled = takes(cls, "forward", "pixel_attention_mask") and "connector" in names_used(cls, "__init__")
    return is_tiled and hasattr(cls, "get_placeholder_mask") and not hasattr(cls, "inputs_merger")


def _scatters_unchecked(cls: type) -> bool:
    names = names_used(cls, "inputs_merger")
    return (
        is_merger(cls) and "masked_scatter" in names and not names & {"torch_compilable_check", "get_placeholder_mask"}
    )


def _deals_by_block(cls: type) -> bool:
    """SmolVLM's merger drops spare features, and breaks the graph itself."""
    if not is_merger(cls) or "block_offset" not in names_used(cls, "inputs_merger"):
        return False
    import torch

    _UNCOMPILED["compare"] = torch._disable_dynamo(_compare_totals)  # made here, as it cannot be while tracing
    return True


def _fails_by_itself(cls: type) -> bool:
    return is_merger(cls) and not _scatters_unchecked(cls) and not _deals_by_block(cls)


FAULT = Fault(
    id="merger-mismatch",
    effect="In the Idefics line, a row that lost image tokens hands its image to the next row, or fails obscurely.",
    remedy="Images and placeholders are counted row by row, and a mismatch is refused with its likely cause.",
    affects={"transformers": ">=4.45"},
    errors=[
        "shape mismatch: value tensor of shape [8, 48] cannot be broadcast to indexing result of shape [4, 48]",
        "Error detected in IndexPutBackward0",
    ],
    fixes=[
        EachClass("inputs_merger", where=is_plain_copy, around=scatter_when_compiling),
        EachClass("inputs_merger", where=_fails_by_itself, before=check_totals),
        EachClass("inputs_merger", where=_scatters_unchecked, before=check_totals_in_graph),
        EachClass("inputs_merger", where=_deals_by_block, before=check_totals_between_graphs),
        EachClass("get_placeholder_mask", where=_is_folded, before=check_totals),
        EachClass("forward", where=lambda cls: is_merger(cls) or _is_folded(cls), before=check_rows),
    ],
    probe="merging:mismatched_counts",
)
