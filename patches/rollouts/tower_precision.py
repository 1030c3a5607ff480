"""Part of a rollout runs outside the autocast that accelerate puts round the model's `forward`.

Newer releases encode the images before the first forward, and under adapters `generate` calls the inner model, which
accelerate never wrapped. FSDP1's blocks then compute in half precision, and the layers round them in fp32.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, ErrorPattern, Fault, Wrap
from vlfix._seams import errors, places
from vlfix._seams.generate import GENERATE
from vlfix._seams.models import submodules
from vlfix._seams.trainers.rollout import FOLLOW_ROLLOUTS, rollout_by
from vlfix._seams.trainers.specs import SEVERAL_RANKS
from vlfix._seams.upstream import Module


def _has_two_dtypes(model: Module) -> bool:
    blocks = [part for part in submodules(model) if type(part).__name__ == "FullyShardedDataParallel"]
    inside = {block.mixed_precision.param_dtype for block in blocks} - {None}
    return bool(inside) and model.get_input_embeddings().weight.dtype not in inside


def under_autocast(call: Call) -> object:
    if (rollout := rollout_by(call.instance)) is None or not _has_two_dtypes(call.instance):
        return call.run()
    acted(__name__)
    with rollout.trainer.accelerator.autocast():
        return call.run()


def beneath_adapters(call: Call) -> object:
    return call.run() if "_original_forward" in vars(call.instance) else under_autocast(call)


FAULT = Fault(
    id="tower-precision",
    kind="crash",
    trigger="Training fp32 weights under FSDP1, with bf16=True.",
    effect="The rollout crashes in the vision tower, or with LoRA in any block, on tensors of two dtypes.",
    remedy="That part of the rollout runs under the trainer's autocast.",
    affects={"trl": ">=0.20"},
    errors=[
        ErrorPattern("mat1 and mat2 must have the same dtype, but got Float and BFloat16", inside=errors.IN_A_ROLLOUT)
    ],
    feature=SEVERAL_RANKS,
    fixes=[
        *FOLLOW_ROLLOUTS,
        EachClass("_prepare_multimodal_encoder_kwargs_for_generation", around=under_autocast),
        Wrap(GENERATE, around=beneath_adapters, place=places.Generate.AUTOCAST),
    ],
)
