"""Part of a rollout runs outside the autocast that accelerate puts round the model's `forward`.

Newer releases encode the images before the first forward, and under adapters `generate` calls the inner model, which
accelerate never wrapped. FSDP1's blocks then compute in half precision, and the layers round them in fp32. With
bf16 weights, a tower that does not cast its own input is handed fp32 pixels.
"""

import re

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, ErrorPattern, Fault, Wrap
from vlfix._seams import errors, places
from vlfix._seams.generate import GENERATE
from vlfix._seams.models import submodules
from vlfix._seams.trainers.rollout import FOLLOW_ROLLOUTS, rollout_by
from vlfix._seams.trainers.state import state_of
from vlfix._seams.upstream import Module

_OF_TWO_DTYPES = re.compile(r"^Input type .* should be the same|have the same dtype|^expected scalar type|^mixed dtype")


def _has_two_dtypes(model: Module) -> bool:
    blocks = [part for part in submodules(model) if type(part).__name__ == "FullyShardedDataParallel"]
    inside = {block.mixed_precision.param_dtype for block in blocks} - {None}
    if not inside:
        return False
    # PEFT casts an adapter's input to the dtype that its weight has outside the block.
    adapters = [weight for name, weight in model.named_parameters() if ".lora_" in name]
    return any(weight.dtype not in inside for weight in (model.get_input_embeddings().weight, *adapters))


def under_autocast(call: Call) -> object:
    if (rollout := rollout_by(call.instance)) is None:
        return call.run()
    trainer, state = rollout.trainer, state_of(rollout.trainer)
    if not state.samples_under_autocast and not _has_two_dtypes(call.instance):
        try:
            return call.run()
        except RuntimeError as error:
            # Only this error tells such a tower from the others, which keep their bits. Nothing is sampled before it.
            is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
            if is_sharded or not trainer.accelerator.native_amp or not _OF_TWO_DTYPES.search(str(error)):
                raise
        state.samples_under_autocast = True
    acted(__name__)
    with trainer.accelerator.autocast():
        return call.run()


def beneath_adapters(call: Call) -> object:
    return call.run() if "_original_forward" in vars(call.instance) else under_autocast(call)


FAULT = Fault(
    id="tower-precision",
    kind="crash",
    trigger="Setting bf16=True, with fp32 weights under FSDP1, or with bf16 weights in Kimi, Aria or DeepSeek-OCR.",
    setting="bf16",
    effect="The rollout crashes in the vision tower, or with LoRA in any block, on tensors of two dtypes.",
    remedy="That part of the rollout runs under the trainer's autocast.",
    affects={"trl": ">=0.20"},
    errors=[
        ErrorPattern("mat1 and mat2 must have the same dtype, but got Float and BFloat16", inside=errors.IN_A_ROLLOUT),
        ErrorPattern(
            "Input type (torch.FloatTensor) and weight type (...) should be the same", inside=errors.IN_A_ROLLOUT
        ),
        ErrorPattern("Input type (float) and bias type (c10::BFloat16) should be the same", inside=errors.IN_A_ROLLOUT),
    ],
    fixes=[
        *FOLLOW_ROLLOUTS,
        EachClass("_prepare_multimodal_encoder_kwargs_for_generation", around=under_autocast),
        Wrap(GENERATE, around=beneath_adapters, place=places.Generate.AUTOCAST),
    ],
)
