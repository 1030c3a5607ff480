"""With adapters, DDP cannot take one mode of checkpointing, and ZeRO-3 cannot take the other.

DDP searches each forward's graph for unused weights. Reentrant checkpointing hides a layer's weights from that search,
so they are marked as done, and then met again. The other mode keeps the weights that its replay reads, and before
DeepSpeed 0.19.3 the frozen ones are emptied at once. Both modes give the same gradients.

Reentrant replays also fail where a weight gets its gradient in several of them: in a tower that runs twice, and in
layers that FSDP1 has not wrapped one by one.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.messages import announce
from vlfix._engine.records import EachClass, ErrorPattern, Fault, Wrap
from vlfix._engine.stack import is_loaded_within
from vlfix._seams import errors, places
from vlfix._seams.checkpointing import FLAG
from vlfix._seams.forward import is_compiling
from vlfix._seams.models import beneath_peft, class_of, is_fsdp, is_model, submodules, takes, text_model_of, uses_fsdp
from vlfix._seams.towers import kinds_taken
from vlfix._seams.trainers.redeeming import names_media
from vlfix._seams.trainers.specs import SEVERAL_RANKS
from vlfix._seams.training import BEFORE_DISTRIBUTING, checkpointed_layers, chosen_mode, set_reentrant
from vlfix._seams.upstream import Module

_FREEING = ("FULL_SHARD", "HYBRID_SHARD")


def suit_ddps_search_for_unused_weights(call: Call, model: Module) -> object:
    trainer, ddp = call.instance, getattr(call.instance.accelerator, "ddp_handler", None)
    if trainer.accelerator.num_processes == 1 or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        return model
    if ddp is None or not ddp.find_unused_parameters or ddp.static_graph or uses_fsdp(trainer.model):
        return model
    layers = checkpointed_layers(trainer.model, reentrant=True)
    if not any(weight.requires_grad for layer in layers for weight in layer.parameters()):
        return model
    if chosen_mode(trainer) is None:
        acted(__name__)
        announce("checkpointing is not reentrant, since DDP looks for unused weights")
        set_reentrant(layers, False)
    elif trainer.args.ddp_find_unused_parameters is None:
        acted(__name__)
        ddp.find_unused_parameters = False
    elif kinds_taken(trainer.model):
        raise ValueError(
            "vlfix: DDP cannot find unused weights under reentrant checkpointing. Set use_reentrant=False in "
            "gradient_checkpointing_kwargs, or ddp_find_unused_parameters=False."
        )
    return model


def replay_reentrantly(call: Call, model: Module) -> object:
    trainer = call.instance
    if trainer.is_deepspeed_enabled and trainer.accelerator.state.deepspeed_plugin.zero_stage == 3:
        layers = checkpointed_layers(trainer.model, reentrant=False)
        if not all(weight.requires_grad for layer in layers for weight in layer.parameters()):
            acted(__name__)
            announce("checkpointing is reentrant, since this DeepSpeed empties frozen weights in any other replay")
            set_reentrant(layers, True)
    return model


def _trains_outside_its_own_units(module: Module) -> bool:
    inside: list[Any] = [child for child in module.children() if not is_fsdp(type(child))]
    return any(w.requires_grad for w in module.parameters(recurse=False)) or any(
        map(_trains_outside_its_own_units, inside)
    )


def _joins_the_backward_pass(layer: Module, model: Module) -> bool:
    """A frozen tower does so too, where its weights are views of one flat weight with others that train."""
    if _trains_outside_its_own_units(layer):
        return True
    is_a_vlm = names_media(class_of(bare := beneath_peft(model.module)))
    return is_a_vlm and _trains_outside_its_own_units(model.module) and layer not in submodules(text_model_of(bare))


def suit_layers_that_share_a_unit(_: Call, model: Module) -> object:
    """FSDP1 frees a unit's weights once they have a gradient, which under reentrant replays is after its last layer."""
    if type(model).__name__ != "FullyShardedDataParallel" or model.sharding_strategy.name not in _FREEING:
        return model
    wrapped = {part.module for part in submodules(model) if is_fsdp(type(part))}
    layers = [layer for layer in checkpointed_layers(model, reentrant=True) if layer not in wrapped]
    layers = [layer for layer in layers if "layers" not in layer._modules and _joins_the_backward_pass(layer, model)]
    if len(layers) > 1:
        acted(__name__)
        announce("checkpointing is not reentrant in the layers that FSDP does not wrap one by one")
        set_reentrant(layers, False)
    return model


def _is_on_several_ranks() -> bool:
    from torch import distributed

    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def suit_a_tower_that_runs_twice(call: Call) -> None:
    """Each reentrant replay hands a weight its gradient, and DDP, DeepSpeed and FSDP take only one in a step."""
    if call.get("pixel_values_videos") is None or call.get("pixel_values") is None:
        return
    import torch

    model = call.instance
    if not torch.is_grad_enabled() or is_compiling() or not _is_on_several_ranks():
        return
    of_the_text = set(submodules(text_model_of(model)))
    layers = [layer for layer in checkpointed_layers(model, reentrant=True) if layer not in of_the_text]
    weights = [weight for layer in layers for weight in layer.parameters()]
    if not any(weight.requires_grad for weight in weights):
        return
    acted(__name__)
    if any(hasattr(w, "ds_id") and not w.requires_grad for w in weights) and is_loaded_within("deepspeed", "<0.19.3"):
        announce("the tower is not checkpointed, since it runs for images and for videos, and this DeepSpeed is old")
        for layer in layers:
            setattr(layer, FLAG, False)
    else:
        announce("the tower's checkpointing is not reentrant, since it runs for images and for videos")
        set_reentrant(layers, False)


FAULT = Fault(
    id="checkpointing-mode",
    kind="crash",
    trigger="Checkpointing on several GPUs: with adapters, with images beside videos, or with FSDP1 in some families.",
    setting="DDP",
    effect="On several GPUs, the first backward pass crashes.",
    remedy="Checkpointing runs in the mode that DDP, ZeRO-3 or FSDP can take.",
    affects={"trl": ">=0.20"},
    requires=["checkpointing-settings", "rollout-checkpointing"],
    errors=[
        "Expected to mark a variable ready only once",
        ErrorPattern(errors.RECOMPUTED, near=["engine.py:backward"]),
    ],
    upstream=["https://github.com/huggingface/transformers/issues/47254"],
    feature=SEVERAL_RANKS,
    fixes=[
        Wrap(BEFORE_DISTRIBUTING, after=suit_ddps_search_for_unused_weights),
        Wrap(BEFORE_DISTRIBUTING, after=replay_reentrantly, only_on={"deepspeed": "<0.19.3"}),
        Wrap("accelerate.accelerator:Accelerator.prepare_model", after=suit_layers_that_share_a_unit),
        EachClass(
            "forward",
            where=lambda cls: is_model(cls) and takes(cls, "forward", "pixel_values", "pixel_values_videos"),
            prepare=suit_a_tower_that_runs_twice,
            place=places.Forward.TOWER_TWICE,
        ),
    ],
)
