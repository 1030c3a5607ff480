"""vLLM loads a processor of its own from the model's folder, and never learns what the user set on the trainer's."""

from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.messages import announce, warn
from vlfix._engine.records import Fault
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.adapters import AtTrainer, state_of
from vlfix._seams.trainers.rollout import Rollout, rollout_through_vllm
from vlfix._seams.vllm import SETTINGS, at_the_engine
from vlfix.patches.vllm._settings import own_settings, per_call


def _has_pictures(row: Any) -> bool:
    return isinstance(row, dict) and "image" in (row.get("multi_modal_data") or ())


def pass_them_on(rollout: Rollout, call: Call) -> Any:
    rows = call.get("prompts")
    if not isinstance(rows, list) or not any(map(_has_pictures, rows)) or call.get("mm_processor_kwargs"):
        return call.run()
    if settings := own_settings(rollout.trainer):
        if state_of(rollout.trainer).is_first("vllm-settings told"):
            announce(f"vLLM's processor takes {', '.join(settings)} from the trainer's")
        call.set("prompts", [{"mm_processor_kwargs": settings} | row if _has_pictures(row) else row for row in rows])
    return call.run()


def warn_of_them(call: Call) -> Any:
    """A request has no room for them. The server may have been given them already, so this only warns."""
    trainer, state = call.instance, state_of(call.instance)
    has_a_server = rollout_through_vllm() and trainer.args.vllm_mode == "server"
    if has_a_server and "image" in state.kinds and state.is_first("vllm-settings told"):
        try:
            settings = own_settings(trainer)
        except OSError:  # the model's folder has no processor to compare with
            settings = per_call(trainer)
        if settings:
            warn(
                f"the trainer's processor has its own {', '.join(settings)}, which cannot be sent to a vLLM server. "
                "Serve a folder into which that processor has been saved."
            )
    return call.run()


FAULT = Fault(
    id="vllm-settings",
    kind="wrong",
    trigger="Sampling with vLLM, after setting max_pixels or the like on the processor.",
    effect="vLLM resizes or normalises the pictures in another way than the loss does.",
    remedy="A colocated engine gets the trainer's settings. With a server, a warning names them.",
    affects={"trl": ">=0.20", "vllm": ">=0.10"},
    harms=Subject.sees_pictures,
    requires=["vllm-prompts"],
    fixes=[*at_the_engine(pass_them_on, SETTINGS), AtTrainer("planning", around=warn_of_them, order=6)],
)
