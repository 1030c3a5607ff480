"""`generate` encodes the pictures before its first forward, outside the autocast that accelerate puts round that.

Under FSDP1 the tower's blocks then compute in half precision, and the layers round them in fp32.
"""

from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fault
from vlfix._seams.models import submodules
from vlfix._seams.trainers.rollout import FOLLOW_ROLLOUTS, rollout_by


def _is_fsdp_1_block(module: Any) -> bool:
    return type(module).__name__ == "FullyShardedDataParallel" and module.mixed_precision.param_dtype is not None


def under_autocast(call: Call) -> Any:
    if (rollout := rollout_by(call.instance)) is None or not any(map(_is_fsdp_1_block, submodules(call.instance))):
        return call.run()
    with rollout.trainer.accelerator.autocast():
        return call.run()


FAULT = Fault(
    id="tower-precision",
    kind="crash",
    trigger="Training fp32 weights under FSDP1, with bf16=True.",
    effect="The rollout crashes in the vision tower, on tensors of two dtypes.",
    remedy="The rollout encodes its pictures under the trainer's autocast.",
    affects={"transformers": ">=5.18", "trl": ">=0.20"},
    errors=["mat1 and mat2 must have the same dtype, but got Float and BFloat16"],
    fixes=[*FOLLOW_ROLLOUTS, EachClass("_prepare_multimodal_encoder_kwargs_for_generation", around=under_autocast)],
)
