"""For FSDP, PEFT and older accelerates look up each class in `_no_split_modules`, and raise at one that is not there.

A VLM's list also names layers that only some configs build, such as a tower's pooling head.
"""

import os

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._seams.models import submodules
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.specs import SEVERAL_RANKS
from vlfix._seams.upstream import Module

_NAMES = "FSDP_TRANSFORMER_CLS_TO_WRAP"
_ERROR = "Could not find the transformer layer class to wrap in the model"


def _listed_and_present(model: Module) -> tuple[set[str], set[str]]:
    parts = submodules(model)
    listed = {name for part in parts for name in getattr(part, "_no_split_modules", None) or ()}
    return listed, listed & {type(part).__name__ for part in parts}


def wrap_the_layers_that_exist(call: Call) -> object:
    try:
        return call.run()
    except Exception as error:
        # A name that the user has given is theirs to correct.
        if (
            _ERROR not in str(error)
            or _NAMES in os.environ
            or not (present := _listed_and_present(call.get("model"))[1])
        ):
            raise
    acted(__name__)
    os.environ[_NAMES] = ",".join(sorted(present))  # PEFT takes the names in no other way
    try:
        return call.run()
    finally:
        del os.environ[_NAMES]


def name_the_layers_that_exist(call: Call) -> object:
    plugin = call.instance
    is_the_users_list = plugin.transformer_cls_names_to_wrap is not None
    try:
        return call.run()
    except ValueError as error:
        present = _listed_and_present(call.get("model"))[1]
        if "Could not find the transformer layer class" not in str(error) or is_the_users_list or not present:
            raise
    acted(__name__)
    plugin.transformer_cls_names_to_wrap = sorted(present)
    return call.run()


def _lacks_a_layer(subject: Subject) -> bool:
    listed, present = _listed_and_present(subject.model)
    return listed != present


FAULT = Fault(
    id="absent-layers",
    kind="crash",
    trigger="Training LLaVA, Gemma or SmolVLM under FSDP, with adapters or with an older accelerate.",
    setting="FSDP",
    effect="The trainer crashes before its first step, looking for a class of layer that the model does not have.",
    remedy="FSDP wraps the listed layers that the model has.",
    affects={"trl": ">=0.20"},
    harms=_lacks_a_layer,
    feature=SEVERAL_RANKS,
    errors=[_ERROR, "Could not find the transformer layer class ... in the model."],
    fixes=[
        Wrap("peft.utils.other:fsdp_auto_wrap_policy", around=wrap_the_layers_that_exist, needs=("model",)),
        Wrap(
            "accelerate.utils.dataclasses:FullyShardedDataParallelPlugin.set_auto_wrap_policy",
            around=name_the_layers_that_exist,
            needs=("model",),
        ),
    ],
)
