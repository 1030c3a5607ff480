"""Mllama's tower hands the language model features from the wrong layers.

Its checkpoints were trained on what goes *into* each of `intermediate_layers_indices`, and releases up to 4.54 agree.
4.55 uses the last layer's output for all of them, and later releases use what comes *out of* each.
"""

import contextlib
from typing import Any

from vlfix._call import Call
from vlfix._fault import Fault, Wrap

from ._models import Tensor

_FILE = "transformers.models.mllama.modeling_mllama"


def count_from_the_input(call: Call) -> Any:
    output = call.run()
    if len(output.hidden_states or ()) == len(call.instance.layers):
        output.hidden_states = (call.get("hidden_states"), *output.hidden_states)
    return output


def take_from_the_layers(call: Call) -> Any:
    import torch

    tower = call.instance
    inputs: list[Tensor] = []

    def note(_: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        inputs.append(args[0] if args else kwargs["hidden_state"])

    with contextlib.ExitStack() as hooks:
        for layer in tower.transformer.layers:
            hooks.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        output = call.run()
    stock, chosen = output[0], torch.stack([inputs[index] for index in tower.intermediate_layers_indices], -1)
    chosen = chosen.reshape(*stock.shape[:3], -1, chosen.shape[-2] * chosen.shape[-1])[..., : stock.shape[3], :]
    output.last_hidden_state = torch.cat([stock[..., : -chosen.shape[-1]], chosen], -1)
    return output


FAULT = Fault(
    id="tower-features",
    effect="Mllama's language model gets image features from other tower layers than it was trained on.",
    remedy="The features come from the layers that its first releases used.",
    affects={"transformers": ">=4.55"},
    upstream=["https://github.com/huggingface/transformers/pull/39785"],
    fixes=[
        Wrap(
            f"{_FILE}:MllamaVisionModel.forward", around=take_from_the_layers, only_on={"transformers": ">=4.55,<4.56"}
        ),
        Wrap(f"{_FILE}:MllamaVisionEncoder.forward", around=count_from_the_input, only_on={"transformers": ">=4.56"}),
    ],
    probe="merging:intermediate_layers",
)
