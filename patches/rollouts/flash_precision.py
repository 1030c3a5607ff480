"""Flash attention takes half precision only, and part of a rollout runs outside the trainer's autocast.

Newer releases encode the images before the first forward, and under adapters `generate` calls the inner model, which
accelerate never wrapped. With fp32 weights, the kernel is then handed fp32.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault, Wrap
from vlfix._seams import errors, places
from vlfix._seams.attention import FLASH_FORWARD
from vlfix._seams.context import context
from vlfix._seams.trainers.rollout import FOLLOW_ROLLOUTS

_STATES = ("query_states", "key_states", "value_states")


def in_the_trainers_precision(call: Call) -> object:
    """Casts round a call that the kernel would refuse. The rest of the rollout stays in fp32, as it is with sdpa."""
    import torch

    query = call.get("query_states")
    is_refused = query.dtype == torch.float32 and call.get("target_dtype") in (None, torch.float32)
    if not is_refused or query.device.type == "npu" or not context.rollout:  # Ascend's kernel takes fp32
        return call.run()
    half = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(context.rollout.trainer.accelerator.mixed_precision)
    if half is None:
        return call.run()
    acted(__name__)
    for name in _STATES:
        call.set(name, call.get(name).to(half))
    output = call.run()
    return (output[0].float(), *output[1:]) if isinstance(output, tuple) else output.float()


FAULT = Fault(
    id="flash-precision",
    kind="crash",
    trigger="Training fp32 weights with bf16=True, which are TRL's defaults, and flash attention.",
    setting="flash attention",
    effect="The first rollout crashes in the vision tower, or with LoRA in any layer, since the kernel gets fp32.",
    remedy="The kernel gets the trainer's half precision.",
    affects={"trl": ">=0.20"},
    stock_runs=(),
    errors=[ErrorPattern("FlashAttention only support fp16 and bf16 data type", inside=errors.IN_A_ROLLOUT)],
    fixes=[
        *FOLLOW_ROLLOUTS,
        Wrap(
            FLASH_FORWARD,
            around=in_the_trainers_precision,
            place=places.Flash.PRECISION,
            needs=(*_STATES, "target_dtype"),
        ),
    ],
)
