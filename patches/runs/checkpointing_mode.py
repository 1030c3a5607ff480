"""With adapters, DDP cannot take one mode of checkpointing, and ZeRO-3 cannot take the other.

DDP searches each forward's graph for unused weights. Reentrant checkpointing hides a layer's weights from that search,
so they are marked as done, and then met again. The other mode keeps the weights that its replay reads, and before
DeepSpeed 0.19.3 the frozen ones are emptied at once. Both modes give the same gradients.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.messages import announce
from vlfix._engine.records import ErrorPattern, Fault, Wrap
from vlfix._seams import errors
from vlfix._seams.models import uses_fsdp
from vlfix._seams.trainers.specs import SEVERAL_RANKS
from vlfix._seams.training import BEFORE_DISTRIBUTING, checkpointed_layers, chosen_mode, set_reentrant
from vlfix._seams.upstream import Module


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
    else:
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


FAULT = Fault(
    id="checkpointing-mode",
    kind="crash",
    trigger="Training adapters under DDP or ZeRO-3, with checkpointing at its defaults.",
    effect="With adapters on several GPUs, the first backward pass crashes.",
    remedy="Checkpointing runs in the mode that DDP or ZeRO-3 can take.",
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
    ],
)
