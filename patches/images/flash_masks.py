"""Flash attention is either causal or two-way for a whole row. Gemma3 and others attend both ways inside an image.

transformers drops that part of the mask in silence, until 5.27 refuses it.
"""

from collections.abc import Callable
from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fault, Wrap
from vlfix._seams.attention import uses_flash
from vlfix._seams.forward import holds_no_values, is_compiling
from vlfix._seams.models import is_built_in, is_decoding, names_used, takes
from vlfix._seams.subject import built_on
from vlfix._seams.upstream import Config, Tensor

_BUILDERS = ("create_causal_mask", "create_sliding_window_causal_mask", "create_masks_for_generate")


def _refuse(config: Config) -> None:
    raise ValueError(
        f"vlfix: {config.model_type} attends both ways inside an image or a prompt. Flash attention "
        f"({config._attn_implementation}) cannot express that mask, and would give other results than the model was "
        'trained to. Load the model with attn_implementation="sdpa". (flash-masks)'
    )


def _starts_a_sequence(call: Call, states: Tensor | None) -> bool:
    if states is None or is_compiling() or holds_no_values(states):
        return False
    return states.shape[1] > 1 and not is_decoding(call, states.shape[1])


def _sees_the_next_token(overlay: Callable[..., Any] | None, blocks: Tensor | None, states: Tensor) -> Tensor:
    import torch

    rows, columns = (torch.arange(size, device=states.device) for size in states.shape[:2])
    sees = torch.zeros(len(rows), len(columns) - 1, dtype=torch.bool, device=states.device)
    if overlay is not None:
        sees |= overlay(rows[:, None], rows.new_zeros(()), columns[None, :-1], columns[None, 1:]).to(sees)
    if blocks is not None:
        blocks = blocks[:, : len(columns)].to(states.device)
        sees |= (blocks[:, :-1] == blocks[:, 1:]) & (blocks[:, 1:] >= 0)
    return sees


def refuse_a_two_way_part(call: Call) -> None:
    """Refuses a mask that is two-way only in places. A model that is two-way everywhere tells the kernel so itself."""
    overlay, blocks = call.get("or_mask_function"), call.get("block_sequence_ids")
    if (overlay is None and blocks is None) or not uses_flash(config := call.get("config").get_text_config()):
        return
    states = call.get("inputs_embeds" if call.accepts("inputs_embeds") else "input_embeds")
    mask = call.get("attention_mask")
    if not _starts_a_sequence(call, states) or (mask is not None and getattr(mask, "shape", ()) != states.shape[:2]):
        return
    sees = _sees_the_next_token(overlay, blocks, states)
    if mask is not None:
        sees = sees[(mask[:, :-1] * mask[:, 1:]).to(sees)]
    if sees.any() and not sees.all():
        _refuse(config)


def refuse_in_a_models_own_builder(call: Call) -> None:
    """Refuses flash attention in Gemma3 before 4.53 and PaliGemma before 5.0, whose layers are always causal."""
    config, types = call.instance.config.get_text_config(), call.get("token_type_ids")
    if not uses_flash(config) or not _starts_a_sequence(call, call.get("input_tensor")):
        return
    has_a_two_way_prompt = "token_type_mask" not in names_used(call.seam.owner, "_update_causal_mask")
    if has_a_two_way_prompt or (types is not None and types.any()):
        _refuse(config)


def refuse_a_tower_with_dense_masks(call: Call) -> None:
    if uses_flash(config := call.instance.config):
        raise ValueError(
            f"vlfix: Mllama masks its tiles and its cross-attention with dense masks. Flash attention "
            f'({config._attn_implementation}) cannot express those. Load the model with attn_implementation="sdpa". '
            "(flash-masks)"
        )


FAULT = Fault(
    id="flash-masks",
    kind="guard",
    trigger="Loading Gemma3, Gemma 4, PaliGemma, Molmo2 or Mllama with flash attention.",
    setting="flash attention",
    effect="With flash attention, the model loses the two-way attention inside its images or its prompt.",
    remedy="A call whose mask flash attention cannot express is refused.",
    affects={"transformers": ">=4.45,<5.27"},
    requires=["flash-sinks"],
    harms=built_on("gemma3", "gemma4", "gemma4_unified", "paligemma", "molmo2", "deepseek_ocr2", "mllama"),
    stock_runs=(),
    fixes=[
        *(
            Wrap(
                f"transformers.masking_utils:{builder}",
                check=refuse_a_two_way_part,
                needs=("config", "attention_mask", "or_mask_function"),
                only_on={"transformers": ">=4.53"},
            )
            for builder in _BUILDERS
        ),
        EachClass(
            "_update_causal_mask",
            where=lambda cls: is_built_in(cls) and takes(cls, "_update_causal_mask", "token_type_ids", "input_tensor"),
            check=refuse_in_a_models_own_builder,
        ),
        EachClass(
            "forward",
            where=lambda cls: is_built_in(cls) and cls.__name__ == "MllamaVisionModel",
            check=refuse_a_tower_with_dense_masks,
            only_on={"transformers": ">=4.53"},
        ),
    ],
)
