"""Samples packed into one row of an M-RoPE model read each other, are cut inside an image, or crash.

The mask builders find boundaries in one row of positions, and M-RoPE has three. The time row stands still inside an
image, so it cuts there; no row at all leaks. The fix works out the text positions, and gives them to the release's
own packing support where it has some. Elsewhere it builds the mask, or, for flash attention, the sample lengths.
"""

import inspect
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.messages import warn
from vlfix._engine.records import EachClass, ErrorPattern, Fault
from vlfix._engine.wrappers import stock_function
from vlfix._seams import places
from vlfix._seams.forward import assert_in_graph, holds_no_values, is_one_graph
from vlfix._seams.models import cache_of, is_decode_step, is_decoding, is_model, names_used, takes
from vlfix._seams.rope_index import POSITION_MODELS, VIDEO, computes_positions, has_grids, kinds_of
from vlfix._seams.subject import having
from vlfix._seams.upstream import Module, Tensor
from vlfix.patches.positions import _packs
from vlfix.patches.positions._flash_packs import FLASH_FIXES
from vlfix.patches.positions._linear_packs import keeps_samples_apart

_UNPACKED = "_vlfix_unpacked"
_REMEDY = "Pass one sample to a row, padded, with an attention_mask."
_AMBIGUITY = (
    "a sample opens with a video, and a later frame looks like the start of the next sample. "
    "Pass input_ids too, or four rows of position_ids: text, t, h, w."
)
# Whether each text model takes a row of text positions. Noted as it is bound: torch.compile cannot trace `names_used`.
_text_row_in: dict[type, bool] = {}


def mark_unpacked(call: Call, result: object) -> object:
    """Marks the positions that the model works out itself. They never restart, so no pack is searched for in them."""
    if isinstance(result, tuple) and hasattr(result[0], "ndim") and not is_one_graph():
        setattr(result[0], _UNPACKED, True)
    return result


def _real_tokens(call: Call, like: Tensor) -> Tensor | None:
    """Returns which tokens are not padding."""
    # None when the caller has settled attention, or continues a cached sequence.
    mask = call.get("attention_mask")
    if is_decoding(call, like.shape[1]) or (mask is not None and getattr(mask, "shape", None) != like.shape[:2]):
        return None
    return (like.new_ones(like.shape[:2]) if mask is None else mask.to(like.device)).bool()


def _is_m_rope(model: Module) -> bool:
    config = getattr(model, "config", None)
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    sections = rope.get("mrope_section") or getattr(getattr(model, "rotary_emb", None), "mrope_section", None)
    return sections is not None and len(sections) == 3


def _grid_positions(call: Call, numbers: Tensor) -> Tensor:
    """Runs the model's own `get_rope_index` on the samples as a padded batch."""
    import torch

    model, ids, real = call.instance, call.get("input_ids"), numbers > 0
    text = _packs.text_positions(numbers)[real]
    rows = (text == 0).cumsum(0) - 1

    def unpacked(values: Tensor) -> Tensor:
        return values.new_zeros(int(rows[-1]) + 1, int(text.max()) + 1).index_put_((rows, text), values[real])

    kinds = call.get("mm_token_type_ids")
    arguments = {name: call.get(name) for name in ("image_grid_thw", "video_grid_thw", "second_per_grid_ts")}
    arguments["mm_token_type_ids"] = unpacked(kinds_of(model.config, ids) if kinds is None else kinds)
    wanted = inspect.signature(model.get_rope_index).parameters
    arguments = {name: value for name, value in arguments.items() if name in wanted}
    apart = model.get_rope_index(unpacked(ids), **arguments, attention_mask=unpacked(real.long()))[0]
    positions = torch.zeros(len(apart), *ids.shape, dtype=apart.dtype, device=ids.device)
    positions[:, real] = apart[:, rows, text]
    return positions


def use_the_ids(call: Call) -> None:
    """Uses the ids, which the text model never sees, to give a flat pack M-RoPE rows and to find where videos end."""
    ids, positions, has_mask = call.get("input_ids"), call.get("position_ids"), call.get("attention_mask") is not None
    if ids is None or positions is None or not has_grids(call) or is_one_graph() or holds_no_values(positions):
        return
    text_model: Any = getattr(call.instance, "language_model", None) or getattr(call.instance, "model", None)
    if hasattr(positions, _UNPACKED) or not _is_fixed(text_model) or not _needs_a_pack_mask(text_model, call):
        return
    if positions.shape[-1] != ids.shape[1] or (real := _real_tokens(call, ids)) is None:
        return
    import torch

    positions = positions.to(ids.device)
    if positions.ndim == 2:
        numbers = _packs.sample_numbers(_packs.starts_from_text(positions.expand_as(ids), real, has_mask), real)
        text = _packs.text_positions(numbers)
        if numbers.max() > 1 and (positions == text)[real].all():  # as a flattening collator writes them
            acted(__name__)
            call.set("position_ids", torch.cat([text[None], _grid_positions(call, numbers)]))
    elif len(positions) == 3:
        grid, is_video = positions.expand(3, *ids.shape), kinds_of(call.instance.config, ids) == VIDEO
        if _packs.starts_from_grid(grid, real, has_mask, None)[1]:
            numbers = _packs.sample_numbers(_packs.starts_from_grid(grid, real, has_mask, is_video)[0], real)
            call.set("position_ids", torch.cat([_packs.text_positions(numbers)[None], grid]))


def _needs_a_pack_mask(model: Module, call: Call) -> bool:
    """Says whether vlfix must keep a pack's samples apart."""
    # A back end such as vLLM's keeps samples apart itself, and so does flash attention that is given their lengths.
    if not _is_m_rope(model):
        return False
    attention = str(model.config._attn_implementation)
    return (
        call.get("cu_seq_lens_q") is None if "flash" in attention else attention in ("eager", "sdpa", "flex_attention")
    )


def _is_fixed(text_model: Module) -> bool:
    return any(cls in _text_row_in for cls in type(text_model).__mro__)


def _takes_text_row(model: Module) -> bool:
    return any(_text_row_in.get(cls, False) for cls in type(model).__mro__)


def _keep_whole(call: Call, tokens: Tensor, grid: Tensor, is_flash: bool) -> None:
    """Keeps each row one sample, by stopping the mask builder from finding boundaries in the time row."""
    import torch

    if is_flash and _takes_text_row(call.instance):
        if grid is not None:
            acted(__name__, earns_credit=False)  # only some rows would have been cut
            text = torch.arange(grid.shape[2], device=grid.device).expand(1, *grid.shape[1:])
            call.set("position_ids", torch.cat([text, grid]))
    elif call.get("attention_mask") is None:
        acted(__name__, grid is not None, earns_credit=False)
        call.set("attention_mask", torch.ones(tokens.shape[:2], dtype=torch.long, device=tokens.device))


def _keep_apart(call: Call, tokens: Tensor, grid: Tensor, numbers: Tensor) -> None:
    """Keeps a pack's samples apart. `grid` is [3, rows, N], and `numbers` says which sample each token is in.

    Eager and sdpa get a [rows, 1, N, N] mask. Flash attention, flex attention and sliding windows get [4, rows, N]
    positions where the release can pack by them. Elsewhere flash attention gets [rows, 1, 1, N] text positions.
    """
    import torch

    model, text = call.instance, _packs.text_positions(numbers)
    attention, layers = str(model.config._attn_implementation), getattr(model.config, "layer_types", None) or ()
    if (is_linear := "linear_attention" in layers) and not keeps_samples_apart(call):
        raise ValueError(
            "vlfix: linear attention carries its state from one packed sample into the next, unless it gets "
            f"cu_seq_lens_q and seq_idx, and the kernels of fla and causal-conv1d are installed. {_REMEDY}"
        )
    slides = "sliding_attention" in layers or getattr(model.config, "use_sliding_window", False)
    is_flash, has_no_cache = "flash" in attention, cache_of(call) is None and not call.get("use_cache")
    acted(__name__)
    call.set("position_ids", grid)
    if attention in ("eager", "sdpa") and not is_linear and not (slides and text.max() >= model.config.sliding_window):
        call.set(
            "attention_mask", _packs.block_mask(numbers, tokens.dtype if tokens.is_floating_point() else model.dtype)
        )
    elif _takes_text_row(model) and has_no_cache and numbers.all() and (len(text) == 1 or not is_flash):
        call.set("position_ids", torch.cat([text[None], grid]))
        call.set("attention_mask", None)
    elif is_flash and not is_linear:
        # Builders pass a 4-D mask through unread, and `split_samples` unpacks this one. Padding is -1.
        call.set("attention_mask", text.masked_fill(numbers == 0, -1)[:, None, None])
    else:
        raise ValueError(f"vlfix: this release cannot keep these packed samples apart in this attention. {_REMEDY}")
    if has_no_cache:
        call.set("use_cache", False)


def _in_one_graph(call: Call, tokens: Tensor, grid: Tensor, numbers: Tensor, is_flash: bool) -> None:
    """Leaves a pack to the release where that can take one, and elsewhere has the graph assert that there is none."""
    import torch

    model = call.instance
    is_linear = "linear_attention" in (getattr(model.config, "layer_types", None) or ())
    if _can_pack_by_itself(call) and not is_flash and (not is_linear or call.get("cu_seq_lens_q") is not None):
        text = _packs.text_positions(numbers)
        call.set("position_ids", torch.cat([text[None], grid]))
    else:
        assert_in_graph((numbers <= 1).all(), f"vlfix: this pack cannot be kept apart within one graph. {_REMEDY}")
        if is_flash or not _takes_text_row(model) or call.get("attention_mask") is not None:
            _keep_whole(call, tokens, grid, is_flash)


def _can_pack_by_itself(call: Call) -> bool:
    has_no_cache = cache_of(call) is None and call.get("use_cache") is False
    return _takes_text_row(call.instance) and call.get("attention_mask") is None and has_no_cache


def separate_samples(call: Call) -> None:
    """Takes [rows, N] text positions, [3, rows, N] (t, h, w), or [4, rows, N] with the text row first."""
    model, positions, tokens = call.instance, call.get("position_ids"), call.get("inputs_embeds")
    tokens = call.get("input_ids") if tokens is None else tokens
    if tokens is None or not _is_m_rope(model):
        return
    has_text_row = positions is not None and positions.ndim == 3 and len(positions) == 4
    if has_text_row and not _takes_text_row(model):
        acted(__name__, earns_credit=False)
        call.set("position_ids", positions[1:])
    if is_decode_step(call, tokens.shape[1]) or holds_no_values(tokens) or not _needs_a_pack_mask(model, call):
        return
    if positions is not None and positions.shape[-1] != tokens.shape[1]:  # one rank's slice of a parallel sequence
        return
    if (real := _real_tokens(call, tokens)) is None:
        return
    is_flash, has_mask = "flash" in str(model.config._attn_implementation), call.get("attention_mask") is not None
    is_unpacked = positions is None or hasattr(positions, _UNPACKED)
    # Under a `device_map`, the embeddings may lie on another device than the other inputs.
    positions = positions.to(tokens.device) if hasattr(positions, "to") else positions
    grid: Any = None if positions is None else (positions[1:] if has_text_row else positions).expand(3, *real.shape)
    if is_unpacked:
        return _keep_whole(call, tokens, grid, is_flash)
    if has_text_row:
        is_in_doubt: Tensor | bool
        starts, is_in_doubt = _packs.starts_from_text(positions[0].expand_as(real), real, has_mask), False
    else:
        starts, is_in_doubt = _packs.starts_from_grid(grid, real, has_mask, None)
    numbers = _packs.sample_numbers(starts, real)
    if is_one_graph():
        if not (has_text_row and _can_pack_by_itself(call)):
            _in_one_graph(call, tokens, grid, numbers, is_flash)
    elif is_in_doubt:
        # With every doubtful start taken for a frame of a video, is it still a pack?
        if _packs.starts_from_grid(grid, real, has_mask, real)[0].any():
            raise ValueError(f"vlfix: these packed positions are ambiguous: {_AMBIGUITY}")
        warn(f"these positions are taken for one sample a row, and may be a pack: {_AMBIGUITY}")
        _keep_whole(call, tokens, grid, is_flash)
    elif numbers.max() > 1:
        _keep_apart(call, tokens, grid, numbers)
    elif not _takes_text_row(model) or (not has_text_row and _packs.has_images(grid)):
        _keep_whole(call, tokens, grid, is_flash)


def _note_if_text_model(cls: type) -> bool:
    if not is_model(cls) or not takes(cls, "forward", "position_ids", "inputs_embeds", "attention_mask"):
        return False
    names = {name for base in cls.__mro__[:-2] for name in names_used(base, "forward")}
    if "rotary_emb" in names:
        # Cosmos 3 Edge gives that name to its time row, and never asks how many rows there are.
        codes = [getattr(stock_function(vars(base).get("forward")), "__code__", None) for base in cls.__mro__[:-2]]
        counts_rows = "num_mrope_axes" in names or any(code and 4 in code.co_consts for code in codes)
        _text_row_in[cls] = "text_position_ids" in names and counts_rows
    return "rotary_emb" in names


FAULT = Fault(
    id="packed-samples",
    kind="wrong",
    trigger="Packing several samples into one row.",
    setting="packing",
    effect="Samples packed into one row of an M-RoPE model read each other, are cut inside an image, or crash.",
    remedy="Attention stops at each sample's start, and a pack that cannot be honoured is refused.",
    affects={"transformers": ">=4.45"},
    harms=having(computes_positions),
    stock_runs=(),
    errors=[
        "expand(...Tensor{[3, 1, 25]}, size=[1, -1]): the number of sizes provided (2) must be greater or equal",
        "...VisionAttention' object has no attribute 'is_causal'",
        ErrorPattern(
            "The size of tensor a (3) must match the size of tensor b (4) at non-singleton dimension 0",
            inside=["modeling_qwen2_vl.py", "modeling_qwen2_5_vl.py"],
            needs_a_traceback=True,
            sizes=lambda *sizes: sizes == (3, 4, 0),
        ),
    ],
    upstream=[
        "https://github.com/volcengine/verl/issues/2958",
        "https://github.com/huggingface/transformers/issues/39400",
    ],
    fixes=[
        EachClass("get_rope_index", after=mark_unpacked),
        EachClass(
            "forward",
            where=computes_positions,
            expects=POSITION_MODELS,
            prepare=use_the_ids,
            place=places.Forward.PACK_POSITIONS,
        ),
        EachClass(
            "forward",
            where=_note_if_text_model,
            expects={"qwen2_vl.Qwen2VLModel": "<4.52", "qwen2_vl.Qwen2VLTextModel": ">=4.52"},
            prepare=separate_samples,
            place=places.Forward.PACK_MASK,
        ),
        *FLASH_FIXES,
    ],
)
