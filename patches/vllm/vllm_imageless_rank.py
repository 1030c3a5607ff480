"""Ranks that have images gather them for the log, while a rank with none goes on to gather vLLM's statistics.

Here the images wait until the rollout's end, where every rank can take part.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import DECLINED, ErrorPattern, Fault, Wrap
from vlfix._seams import errors
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.image_log import JOIN_THE_IMAGE_LOG, all_ranks_log_images
from vlfix._seams.trainers.rollout import rollout_through_vllm
from vlfix._seams.trainers.specs import BATCHED, VLLM


def hold_the_images_back(call: Call) -> object:
    """Skips the gather that TRL makes for its log of images, and keeps them for the rollout's end."""
    rollout = rollout_through_vllm()
    if not rollout or (log := rollout.image_log) is None or not log.is_gathering:
        return DECLINED
    if not all_ranks_log_images(rollout.trainer):
        return DECLINED
    acted(__name__)
    log.held_back = call.get("object")
    return []


FAULT = Fault(
    id="vllm-imageless-rank",
    kind="crash",
    trigger="Sampling with vLLM on several GPUs, with some rows that have no image.",
    effect="A rank whose batch has no image falls out of step with the others, and the job hangs.",
    remedy="All ranks gather the images for the log together, at the rollout's end.",
    affects={"trl": ">=0.24", "vllm": ">=0.10"},
    feature=VLLM,
    harms=Subject.sees_images,
    requires=["vllm-prompts", "imageless-rank", "text-only-rows", "unused-tower"],
    trainers=BATCHED,
    errors=[
        ErrorPattern(errors.TIMED_OUT, inside=errors.IN_A_TRAINER, near=["vllm_generation.py"]),
        ErrorPattern(errors.MISREAD_SIZE, inside=["distributed_c10d.py:all_gather_object"], needs_a_traceback=True),
        ErrorPattern(errors.UNLIKE_COLLECTIVES, inside=errors.IN_A_TRAINER),
    ],
    fixes=[
        *JOIN_THE_IMAGE_LOG,
        Wrap("accelerate.utils.operations:gather_object", replace=hold_the_images_back, needs=("object",)),
    ],
)
