"""Samples packed into one row of an M-RoPE model read each other, are cut inside an image, or crash.

The mask builders find boundaries in one row of positions, and M-RoPE has three. The time row stands still inside an
image, so it cuts there; no row at all leaks. The fix works out the text positions, and gives them to the release's
own packing support where it has some. Elsewhere it builds the mask, or, for flash attention, the sample lengths.
"""

import inspect
from typing import Any

from vlfix._call import Call
from vlfix._fault import EachClass, Fault, Wrap

from . import _packs
from ._models import Module, Tensor, cache_of, is_decode_step, is_decoding, is_model, names_used, takes
from ._mrope import VIDEO, computes_positions, has_grids, kinds_of

_UNPACKED = "_vlfix_unpacked"
_ONLY_4_53_0 = {"transformers": ">=4.53,<4.53.1"}
_REMEDY = "Pass one sample to a row, padded, with an attention_mask."
# Whether each text model takes a row of text positions. Noted as it is bound: torch.compile cannot trace `names_used`.
_text_row_in: dict[type, bool] = {}


def mark_unpacked(call: Call) -> Any:
    """Positions that the model works out itself never restart, so a padded batch need not be searched."""
    result = call.run()
    if isinstance(result, tuple) and hasattr(result[0], "ndim"):
        setattr(result[0], _UNPACKED, True)
    return result


def _real_tokens(call: Call, like: Tensor) -> Tensor:
    """Which tokens are not padding. None when the caller has settled attention, or continues a cached sequence."""
    mask = call.get("attention_mask")
    if is_decoding(call, like.shape[1]) or (mask is not None and getattr(mask, "shape", None) != like.shape[:2]):
        return None
    return (like.new_ones(like.shape[:2]) if mask is None else mask.to(like.device)).bool()


def _is_m_rope(model: Module) -> bool:
    config = model.config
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
    """Here the ids are still known. They give flat positions their M-RoPE rows, and settle where a video ends."""
    ids, positions = call.get("input_ids"), call.get("position_ids")
    if ids is None or positions is None or hasattr(positions, _UNPACKED) or not has_grids(call):
        return
    is_flat = positions.ndim == 2
    if not (is_flat or len(positions) == 3) or (real := _real_tokens(call, ids)) is None:
        return
    import torch

    if is_flat:
        numbers = _packs.sample_numbers(_packs.starts_from_text(positions.expand_as(ids), real), real)
        positions = _grid_positions(call, numbers)
    else:
        positions = positions.expand(3, *ids.shape)
        is_video = kinds_of(call.instance.config, ids) == VIDEO
        numbers = _packs.sample_numbers(_packs.starts_from_grid(positions, real, is_video), real)
    text_model = getattr(call.instance, "language_model", None) or getattr(call.instance, "model", None)
    if text_model is not None and _is_mended(text_model) and _is_m_rope(text_model):
        call.set("position_ids", torch.cat([_packs.text_positions(numbers)[None], positions]))


def _is_mended(text_model: Module) -> bool:
    return any(cls in _text_row_in for cls in type(text_model).__mro__)


def _takes_text_row(model: Module) -> bool:
    return any(_text_row_in.get(cls, False) for cls in type(model).__mro__)


def _keep_whole(call: Call, tokens: Tensor, grid: Tensor, is_flash: bool) -> None:
    """One sample to a row: stop the builder from finding boundaries in the time row."""
    import torch

    if is_flash and _takes_text_row(call.instance):
        if grid is not None:
            text = torch.arange(grid.shape[2], device=grid.device).expand(1, *grid.shape[1:])
            call.set("position_ids", torch.cat([text, grid]))
    elif call.get("attention_mask") is None:
        call.set("attention_mask", torch.ones(tokens.shape[:2], dtype=torch.long, device=tokens.device))


def _keep_apart(call: Call, tokens: Tensor, grid: Tensor, numbers: Tensor, attention: str) -> None:
    import torch

    model, text = call.instance, _packs.text_positions(numbers)
    layers = set(getattr(model.config, "layer_types", None) or ())
    if "linear_attention" in layers:
        raise ValueError(f"vlfix: linear attention carries its state from one packed sample into the next. {_REMEDY}")
    if cache_of(call) is None:
        call.set("use_cache", False)
    is_flash, is_unpadded = "flash" in attention, bool(numbers.all())
    if _takes_text_row(model) and is_unpadded and cache_of(call) is None and (len(text) == 1 or not is_flash):
        call.set("position_ids", torch.cat([text[None], grid]))
        call.set("attention_mask", None)
        return
    slides = "sliding_attention" in layers or getattr(model.config, "use_sliding_window", False)
    if not is_flash and (attention not in ("eager", "sdpa") or (slides and text.max() >= model.config.sliding_window)):
        raise ValueError(f"vlfix: this release cannot keep packed samples apart in this model's attention. {_REMEDY}")
    call.set("position_ids", grid)
    if is_flash:
        # Builders pass a 4-D mask through unread, and `split_samples` unpacks this one. Padding is -1.
        call.set("attention_mask", text.masked_fill(numbers == 0, -1)[:, None, None])
    else:
        dtype = tokens.dtype if tokens.is_floating_point() else model.dtype
        call.set("attention_mask", _packs.additive(_packs.causal_within(numbers), dtype))


def separate_samples(call: Call) -> None:
    model, positions, tokens = call.instance, call.get("position_ids"), call.get("inputs_embeds")
    tokens = call.get("input_ids") if tokens is None else tokens
    has_text_row = positions is not None and positions.ndim == 3 and len(positions) == 4
    if tokens is None or (not has_text_row and is_decode_step(call, tokens.shape[1])) or not _is_m_rope(model):
        return
    if has_text_row and not _takes_text_row(model):
        call.set("position_ids", positions[1:])
    attention = str(model.config._attn_implementation)
    if "flash" in attention and call.get("cu_seq_lens_q") is not None:
        return
    if (real := _real_tokens(call, tokens)) is None:
        return
    grid = None if positions is None else (positions[1:] if has_text_row else positions).expand(3, *real.shape)
    if grid is not None and not hasattr(positions, _UNPACKED):
        if has_text_row or positions.ndim == 2:
            starts = _packs.starts_from_text((positions[0] if has_text_row else positions).expand_as(real), real)
        else:
            starts = _packs.starts_from_grid(grid, real, None)
        numbers = _packs.sample_numbers(starts, real)
        if numbers.max() > 1:
            return _keep_apart(call, tokens, grid, numbers, attention)
    _keep_whole(call, tokens, grid, "flash" in attention)


def split_samples(call: Call) -> Any:
    """Flash attention takes a pack as one row with restarting positions."""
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

        edges = torch.cat([(text == 0).nonzero()[:, 0], text.new_tensor([len(text)])]).int()
        for side in "qk":
            call.set(f"cu_seq_lens_{side}", edges)
            call.set(f"max_length_{side}", int(text.max()) + 1)
    output = call.run()
    return output.new_zeros(query.shape).index_put((real,), output.view(-1, *query.shape[2:]))


def prepare_tower(call: Call) -> None:
    """4.53.0's towers lack the attribute that flash attention reads."""
    if "flash" in call.instance.config._attn_implementation:
        call.instance.is_causal = False


def pass_on_lengths(call: Call) -> None:
    """4.53.0's GLM-4V tower keeps its image lengths to itself."""
    if "flash" in call.instance.config._attn_implementation:
        call.set("cu_seqlens_q", call.get("cu_seqlens"))


def split_images(call: Call) -> None:
    """4.53.0's towers hand flash attention a dense mask, and their image lengths under names that it ignores."""
    if (edges := call.kwargs.pop("cu_seqlens_q", None)) is None:
        return
    import torch

    text = torch.cat([torch.arange(length, device=edges.device) for length in edges.diff().tolist()])
    call.set("attention_mask", text[None, None, None])


def add_the_mask(call: Call) -> None:
    """4.53.0's GLM-4V tower adds a boolean mask to its scores, so that a batch's images see each other."""
    mask, query = call.get("attention_mask"), call.get("query")
    if mask is not None and not mask.is_floating_point():
        call.set("attention_mask", _packs.additive(mask, query.dtype))


def _is_tower_attention(cls: type) -> bool:
    return takes(cls, "forward", "cu_seqlens", "kwargs") and "attention_interface" in names_used(cls, "forward")


def _keeps_lengths(cls: type) -> bool:
    return _is_tower_attention(cls) and "max_seqlen" not in names_used(cls, "forward")


def _note_if_text_model(cls: type) -> bool:
    if not is_model(cls) or not takes(cls, "forward", "position_ids", "inputs_embeds", "attention_mask"):
        return False
    names = {name for base in cls.__mro__[:-2] for name in names_used(base, "forward")}
    if "rotary_emb" in names:
        _text_row_in[cls] = "text_position_ids" in names
    return "rotary_emb" in names


FAULT = Fault(
    id="packed-samples",
    effect="Samples packed into one row of an M-RoPE model read each other, are cut inside an image, or crash.",
    remedy="Attention stops at each sample's start, and a pack that cannot be honoured is refused.",
    affects={"transformers": ">=4.45"},
    errors=[
        "expand(torch.LongTensor{[3, 1, 25]}, size=[1, -1]): the number of sizes provided (2) must be greater or "
        "equal to the number of dimensions in the tensor (3)",
        "'VisionAttention' object has no attribute 'is_causal'",
    ],
    upstream=[
        "https://github.com/volcengine/verl/issues/2958",
        "https://github.com/huggingface/transformers/issues/39400",
    ],
    fixes=[
        EachClass("get_rope_index", around=mark_unpacked),
        EachClass("forward", where=computes_positions, before=use_the_ids),
        EachClass("forward", where=_note_if_text_model, before=separate_samples),
        Wrap(
            "transformers.modeling_flash_attention_utils:_flash_attention_forward",
            around=split_samples,
            needs=("query_states", "attention_mask", "query_length", "position_ids"),
        ),
        Wrap(
            "transformers.modeling_flash_attention_utils:_flash_attention_forward",
            before=split_images,
            only_on=_ONLY_4_53_0,
        ),
        EachClass("forward", where=_is_tower_attention, before=prepare_tower, only_on=_ONLY_4_53_0),
        EachClass("forward", where=_keeps_lengths, before=pass_on_lengths, only_on=_ONLY_4_53_0),
        Wrap(
            "transformers.models.glm4v.modeling_glm4v:eager_attention_forward",
            before=add_the_mask,
            only_on=_ONLY_4_53_0,
        ),
    ],
    probe="packing:packed_rows",
)
