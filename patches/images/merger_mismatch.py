"""`inputs_merger` deals image features out to placeholders in order, without checking that they belong together.

When a row has lost placeholders, old releases give a bare shape error and newer ones hand its image to the next row.
"""

import itertools
import traceback
from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.messages import warn
from vlfix._engine.records import EachClass, ErrorPattern, Fault
from vlfix._seams import errors, places
from vlfix._seams.forward import assert_in_graph, holds_no_values, is_compiling
from vlfix._seams.models import is_built_in, is_decoding, names_used, takes
from vlfix._seams.trainers.specs import SPECS
from vlfix.patches.images._merger_copies import is_plain_copy, scatter_when_compiling
from vlfix.patches.images._mergers import CAUSE, MISMATCH, feature_count, is_merger, placeholders

_UNCOMPILED: dict[str, Any] = {}
_TILES_IN_USE = "_vlfix_tiles_in_use"
"""An attribute of the ids, where the last rows have dummy images: how many tiles come before those, and of how many."""


def _compare_totals(call: Call, drops_spare_features: bool = False, in_graph: bool = False) -> None:
    ids, features = call.get("input_ids"), call.get("image_hidden_states")
    slots, features = placeholders(call.instance, ids), call.get("image_features") if features is None else features
    if slots is None or holds_no_values(slots) or slots.shape[-1] == 1 or not hasattr(features, "shape"):
        return
    found, wanted = slots.sum(), feature_count(features)
    if in_graph:
        return assert_in_graph((found == wanted) | (found == 0), MISMATCH)
    # Cached steps and dummy images give features that no placeholder asks for.
    used, total = getattr(ids, _TILES_IN_USE, (1, 1))
    if int(found) not in ((wanted, wanted * used // total, 0) if drops_spare_features else (wanted,)):
        raise ValueError(
            f"vlfix: the images give {wanted} features, but the rows hold {slots.sum(-1).tolist()} placeholders. "
            + CAUSE
        )


def check_totals(call: Call) -> None:
    """Compares the features with the placeholders. While compiling, the merger is left to fail by itself."""
    if not is_compiling():
        _compare_totals(call)


def check_totals_in_graph(call: Call) -> None:
    _compare_totals(call, drops_spare_features=True, in_graph=is_compiling())


def check_totals_between_graphs(call: Call) -> None:
    _UNCOMPILED["compare"](call, drops_spare_features=True)


def explain_a_failure(call: Call) -> object:
    """Names a mismatch as the cause when the merger raises."""
    # A third-party merger may count in its own way, so only its own error shows a mismatch.
    if is_compiling():
        return call.run()
    try:
        return call.run()
    except RuntimeError:
        _compare_totals(call)
        raise


def _is_called_by_an_online_trainer() -> bool:
    """Says whether a TRL trainer is calling, whose processor makes one entry for each row."""
    modules = {spec.module for spec in SPECS if spec.is_online}
    return any(frame.f_globals.get("__name__") in modules for frame, _ in traceback.walk_stack(None))


def check_rows(call: Call) -> None:
    """Refuses rows whose placeholders would take another row's image features."""
    # `pixel_values` is [entries, tiles, channels, height, width]. An entry is a row's images, or one image.
    ids, pixels = call.get("input_ids"), call.get("pixel_values")
    # While compiling, the forward breaks its graph anyway, so this check would be a graph of its own.
    if ids is None or pixels is None or is_compiling() or holds_no_values(ids) or is_decoding(call, ids.shape[1]):
        return
    slots = placeholders(call.instance, ids)
    if slots is None or getattr(pixels, "ndim", 0) != 5 or len(pixels) != len(slots):
        return
    found, tiles = slots.sum(1).tolist(), pixels.flatten(2).any(2).sum(1).tolist()  # all-zero tiles are padding
    vars(ids).pop(_TILES_IN_USE, None)
    # Text rows may carry a dummy image, to keep the tower in the graph. Zeroed pixels are left to the totals.
    if not sum(tiles) or not sum(found):
        return
    complaint = f"the rows have {tiles} image tiles, but hold {found} placeholders. {CAUSE}"
    end = max(row for row, count in enumerate(found) if count) + 1
    # The merger deals features out in order, so spare ones do no harm if they all come after the last placeholder.
    used = sum(tiles[:end])
    if 0 < used < sum(tiles) and all(found[row] * used == tiles[row] * sum(found) for row in range(end)):
        return setattr(ids, _TILES_IN_USE, (used, sum(tiles)))
    entry_ends = {0, *(end * sum(found) for end in itertools.accumulate(tiles))}
    splits_an_entry = any(end * sum(tiles) not in entry_ends for end in itertools.accumulate(found))
    # Padded entries are whole things, which no two rows share.
    if splits_an_entry and (min(tiles) < pixels.shape[1] or _is_called_by_an_online_trainer()):
        raise ValueError(f"vlfix: {complaint}")
    if splits_an_entry and all(count * sum(tiles) % sum(found) == 0 for count in found):
        warn(f"{complaint} If the tiles are listed in order without regard to rows, all is well.")


def _is_folded(cls: type) -> bool:
    """Says whether the class merges images in its `forward`, as the newest SmolVLM does."""
    is_tiled = takes(cls, "forward", "pixel_attention_mask") and "connector" in names_used(cls, "__init__")
    return is_tiled and hasattr(cls, "get_placeholder_mask") and not hasattr(cls, "inputs_merger")


def _scatters_unchecked(cls: type) -> bool:
    names = names_used(cls, "inputs_merger")
    return (
        is_merger(cls) and "masked_scatter" in names and not names & {"torch_compilable_check", "get_placeholder_mask"}
    )


def _deals_by_block(cls: type) -> bool:
    """Says whether this is SmolVLM's merger, which drops spare features and breaks the graph itself."""
    if not is_merger(cls) or "block_offset" not in names_used(cls, "inputs_merger"):
        return False
    import torch

    _UNCOMPILED["compare"] = torch._disable_dynamo(_compare_totals)  # made here, as it cannot be while tracing
    return True


def _fails_by_itself(cls: type) -> bool:
    return is_merger(cls) and not _scatters_unchecked(cls) and not _deals_by_block(cls)


def _takes_tiles(cls: type) -> bool:
    home = next((base for base in cls.__mro__ if "inputs_merger" in vars(base)), cls)
    return _is_folded(cls) or (is_merger(cls) and (is_built_in(home) or is_plain_copy(home)))


FAULT = Fault(
    id="merger-mismatch",
    kind="guard",
    trigger="Truncating a prompt inside its image tokens.",
    setting="truncated prompts",
    effect="In the Idefics line, a row that lost image tokens hands its image to the next row, or fails obscurely.",
    remedy="Images and placeholders are counted row by row, and a mismatch is refused with its likely cause.",
    affects={"transformers": ">=4.45"},
    errors=[
        ErrorPattern(errors.VALUE_SHAPE, inside=["inputs_merger"], sizes=lambda _, width, __, room: width == room),
        ErrorPattern(
            f"{errors.IMAGE_TOKENS}: tokens: 4, features: 8",
            inside=["modeling_smolvlm.py", "modeling_idefics"],
            needs_a_traceback=True,
            sizes=lambda tokens, features: tokens < features,
        ),
        "Error detected in IndexPutBackward0",
    ],
    fixes=[
        EachClass("inputs_merger", where=is_plain_copy, replace=scatter_when_compiling),
        EachClass("inputs_merger", where=lambda cls: is_built_in(cls) and _fails_by_itself(cls), check=check_totals),
        EachClass(
            "inputs_merger", where=lambda cls: not is_built_in(cls) and _fails_by_itself(cls), around=explain_a_failure
        ),
        EachClass("inputs_merger", where=_scatters_unchecked, check=check_totals_in_graph),
        EachClass("inputs_merger", where=_deals_by_block, check=check_totals_between_graphs),
        EachClass("get_placeholder_mask", where=_is_folded, check=check_totals),
        EachClass(
            "forward",
            where=_takes_tiles,
            expects={"idefics3.Idefics3Model": ">=4.46", "smolvlm.SmolVLMModel": ">=4.50"},
            check=check_rows,
            place=places.Forward.IMAGE_COUNTS,
        ),
    ],
)
