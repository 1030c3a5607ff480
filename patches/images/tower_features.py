"""Mllama's tower hands the language model features from the wrong layers.

Its checkpoints were trained on what goes *into* each of `intermediate_layers_indices`, and releases up to 4.54 agree.
4.55 uses the last layer's output for all of them, and later releases use what comes *out of* each.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._seams import places
from vlfix._seams.context import context
from vlfix._seams.subject import built_on

_FILE = "transformers.models.mllama.modeling_mllama"


def count_from_the_input(call: Call, output: Any) -> object:
    if len(output.hidden_states or ()) == len(call.instance.layers):
        acted(__name__)
        output.hidden_states = (call.get("hidden_states"), *output.hidden_states)
    return output


def note_the_input(call: Call) -> None:
    if context.tower_inputs is not None:
        context.tower_inputs.append(call.get("hidden_state"))


def take_from_the_layers(call: Call) -> object:
    import torch

    tower = call.instance
    inputs = context.tower_inputs = []
    try:  # `context.having` would break a compiled graph
        output = call.run()
    finally:
        context.tower_inputs = None
    stock, chosen = output[0], torch.stack([inputs[index] for index in tower.intermediate_layers_indices], -1)
    chosen = chosen.reshape(*stock.shape[:3], -1, chosen.shape[-2] * chosen.shape[-1])[..., : stock.shape[3], :]
    acted(__name__)
    output.last_hidden_state = torch.cat([stock[..., : -chosen.shape[-1]], chosen], -1)
    return output


FAULT = Fault(
    id="tower-features",
    kind="wrong",
    trigger="Giving Mllama an image.",
    effect="Mllama's language model gets image features from other tower layers than it was trained on.",
    remedy="The features come from the layers that its first releases used.",
    affects={"transformers": ">=4.55"},
    harms=built_on("mllama"),
    upstream=["https://github.com/huggingface/transformers/pull/39785"],
    fixes=[
        Wrap(
            f"{_FILE}:MllamaVisionEncoderLayer.forward",
            check=note_the_input,
            place=places.Forward.TOWER_FEATURES,
            needs=("hidden_state",),
            only_on={"transformers": ">=4.55,<4.56"},
        ),
        Wrap(
            f"{_FILE}:MllamaVisionModel.forward",
            around=take_from_the_layers,
            place=places.Forward.TOWER_FEATURES,
            only_on={"transformers": ">=4.55,<4.56"},
        ),
        Wrap(f"{_FILE}:MllamaVisionEncoder.forward", after=count_from_the_input, only_on={"transformers": ">=4.56"}),
    ],
)
