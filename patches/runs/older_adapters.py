"""transformers 4.52 moved a VLM's modules, and 5 moved a tower's. An adapter's weights keep the names of its release.

PEFT drops those that it cannot place, with a warning, and the model goes on without the adapter.
"""

from collections import defaultdict

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._seams.models import is_model, submodules
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.redeeming import names_media
from vlfix._seams.upstream import Module
from vlfix.patches.runs._saved_weights import without_containers

_PREFIX = "base_model.model."


def _is_adapted(module: Module) -> bool:
    return not {"base_layer", "original_module"}.isdisjoint(module._modules)


def _renamed(key: str, modules: dict[str, Module], adapted: dict[tuple[str, ...], list[str]]) -> str:
    parts = key.removeprefix(_PREFIX).split(".")
    owners = [".".join(parts[:length]) for length in range(len(parts) - 1, 0, -1)]
    if any(owner in modules and _is_adapted(modules[owner]) for owner in owners):
        return key
    for owner in owners:
        if owner not in modules and len(homes := adapted.get(without_containers(owner), [])) == 1:
            return _PREFIX * key.startswith(_PREFIX) + homes[0] + ".".join(parts).removeprefix(owner)
    return key


def use_this_releases_names(call: Call) -> None:
    model, saved = call.get("model"), call.get("peft_model_state_dict")
    if not any(is_model(cls) and names_media(cls) for cls in set(map(type, submodules(model)))):
        return
    modules = {name.removeprefix(_PREFIX): module for name, module in model.named_modules()}
    adapted = defaultdict[tuple[str, ...], list[str]](list)
    for name in [name for name, module in modules.items() if _is_adapted(module)]:
        adapted[without_containers(name)].append(name)
    renamed = {_renamed(key, modules, adapted): value for key, value in saved.items()}
    if renamed.keys() != saved.keys() and len(renamed) == len(saved):
        acted(__name__)
        call.set("peft_model_state_dict", renamed)


FAULT = Fault(
    id="older-adapters",
    kind="wrong",
    trigger="Loading a VLM's adapter that was saved under another release of transformers.",
    setting="an adapter from another release",
    effect="An adapter from another release is dropped with a warning, and the model runs without it.",
    remedy="Each weight is loaded into the one adapted module whose name differs only in its containers.",
    affects={"transformers": ">=4.45"},
    harms=Subject.sees_images,
    stock_runs=(),
    errors=["Found missing adapter keys while loading the checkpoint"],
    upstream=["https://github.com/huggingface/transformers/issues/38927"],
    fixes=[
        Wrap(
            "peft.utils.save_and_load:set_peft_model_state_dict",
            prepare=use_this_releases_names,
            needs=("model", "peft_model_state_dict"),
        )
    ],
)
