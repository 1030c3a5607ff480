"""Llama 4 and Ministral 3 scale a query by its column, from several thousand on. Left padding moves that column."""

import functools
from collections.abc import Callable

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass
from vlfix._seams import places
from vlfix._seams.forward import is_compiling
from vlfix._seams.models import Overlay, is_model, names_used
from vlfix._seams.upstream import Config, Tensor

_KEYWORD = "vlfix_query_scale"
_FILES = tuple(f"transformers.models.{family}.modeling_{family}" for family in ("llama4", "ministral3"))


def _rule(config: Config) -> tuple[float, int, int]:
    """Returns the scale's weight, the length of each of its steps, and the number of the first token."""
    if hasattr(config, "floor_scale"):
        return config.attn_scale * bool(config.attn_temperature_tuning), config.floor_scale, 1
    rope = config.rope_parameters
    return rope.get("llama_4_scaling_beta") or 0, rope.get("original_max_position_embeddings") or 0, 0


def work_out_the_correction(call: Call) -> None:
    """Hands the layers each query's right scale over its wrong one. Their replays get that keyword too."""
    mask, (weight, step, first) = call.get("attention_mask"), _rule(call.instance.config)
    if not weight or getattr(mask, "ndim", 0) != 2 or mask.shape[1] + first <= step or is_compiling():
        return
    reads_positions = not first and not call.accepts("cache_position")
    if (reads_positions and call.get("position_ids") is not None) or mask[:, 0].all():
        return
    import torch

    length = (call.get("input_ids") if call.get("inputs_embeds") is None else call.get("inputs_embeds")).shape[1]
    columns = torch.arange(mask.shape[1] - length, mask.shape[1], device=mask.device)
    positions = (columns - mask.long().argmax(1, keepdim=True)).clamp(min=0)
    right, wrong = (1 + weight * ((each + first) // step).log1p() for each in (positions, columns))
    acted("left-padding", right != wrong)
    call.kwargs[_KEYWORD] = (right / wrong)[..., None]


def _scaled(project: Callable[[Tensor], Tensor], correction: Tensor, states: Tensor) -> Tensor:
    queries = project(states)
    return (queries * correction.to(queries.device)).to(queries.dtype)


def correct_the_queries(call: Call) -> None:
    correction, layer = call.kwargs.pop(_KEYWORD, None), call.instance
    if correction is not None and not getattr(layer, "use_rope", False):  # Llama 4 scales only its other layers
        call.set("self", Overlay(layer, q_proj=functools.partial(_scaled, layer.q_proj, correction)))


def _is_decoder(cls: type) -> bool:
    return cls.__module__ in _FILES and is_model(cls) and {"layers", "embed_tokens"} <= names_used(cls, "forward")


def _is_attention(cls: type) -> bool:
    return cls.__module__ in _FILES and cls.__name__.endswith("Attention") and "Vision" not in cls.__name__


COLUMN_SCALES = [
    EachClass(
        "forward",
        where=_is_decoder,
        expects={"llama4.Llama4TextModel": ">=5.27"},
        prepare=work_out_the_correction,
        place=places.Forward.ATTENTION_SCALE,
    ),
    EachClass(
        "forward",
        where=_is_attention,
        expects={"llama4.Llama4TextAttention": ">=5.27"},
        prepare=correct_the_queries,
        place=places.Forward.ATTENTION_SCALE,
    ),
]
