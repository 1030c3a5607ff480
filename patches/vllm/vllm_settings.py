"""vLLM loads a processor of its own from the model's folder, and never learns what the user set on the trainer's."""

import os
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.messages import warn
from vlfix._engine.records import Fault
from vlfix._seams import places
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.image_options import image_options
from vlfix._seams.trainers.parts import bare_model
from vlfix._seams.trainers.ranks import stop_together
from vlfix._seams.trainers.rollout import Rollout, rollout_through_vllm
from vlfix._seams.trainers.specs import VLLM
from vlfix._seams.trainers.state import announce_once, state_of
from vlfix._seams.upstream import Trainer
from vlfix._seams.vllm import at_the_engine
from vlfix.patches.vllm import _device_normalisation as on_the_device
from vlfix.patches.vllm._settings import settings_for_vllm, settings_unlike

_CHANGING_EVERY_PIXEL = on_the_device.SETTINGS | {"resample"}
_SAVE_THEM = "Save the processor, with these settings, into the model's folder"


def _has_images(row: object) -> bool:
    return isinstance(row, dict) and "image" in (row.get("multi_modal_data") or ())


def _normalise_as_the_trainer_does(engine: Any, trainer: Trainer) -> None:
    settings = trainer.processing_class.image_processor.to_dict() | image_options(trainer)
    if not on_the_device.set_normalisation(engine, settings):
        raise ValueError(
            "vlfix: the trainer's processor rescales or normalises images in its own way, and vLLM does that inside "
            f"this model, where it cannot be changed. {_SAVE_THEM}. (vllm-settings)"
        )


def send_the_image_settings(rollout: Rollout, call: Call) -> object:
    rows = call.get("prompts")
    if not isinstance(rows, list) or not any(map(_has_images, rows)) or call.get("mm_processor_kwargs"):
        return call.run()
    if settings := settings_for_vllm(rollout.trainer):
        acted(__name__)
        if settings.keys() & on_the_device.SETTINGS and on_the_device.normalises_on_the_device(call.instance):
            _normalise_as_the_trainer_does(call.instance, rollout.trainer)
        announce_once(rollout.trainer, f"vLLM's processor takes {', '.join(settings)} from the trainer's")
        call.set("prompts", [{"mm_processor_kwargs": settings} | row if _has_images(row) else row for row in rows])
    return call.run()


def _settings_of_the_served_folder(trainer: Trainer) -> dict[str, Any]:
    """Returns how the trainer's processor differs from the one saved with the server's model, or else with its own."""
    client = getattr(getattr(trainer, "vllm_generation", trainer), "vllm_client", None)
    served = str(getattr(client, "model", ""))  # only vLLM's own server says it
    try:
        return settings_unlike(trainer, served if os.path.isdir(served) else bare_model(trainer).name_or_path)
    except OSError:  # that folder has no processor to compare with
        return image_options(trainer)


def refuse_what_a_server_cannot_get(call: Call) -> object:
    """Stops a run whose image settings a vLLM server lacks, if they change every pixel."""
    # A request has no room for them. Another size shows in an image's tokens, which vllm-prompts checks.
    trainer, state = call.instance, state_of(call.instance)
    has_a_server = rollout_through_vllm() and trainer.args.vllm_mode == "server"
    if has_a_server and "image" in state.kinds and state.is_first(refuse_what_a_server_cannot_get):
        settings = _settings_of_the_served_folder(trainer) if trainer.accelerator.is_main_process else {}
        named = f"the trainer's processor has its own {', '.join(settings)}, which cannot be sent to a vLLM server."
        remedy = f"{_SAVE_THEM}, and serve that folder."
        stop_together(trainer, "vllm-settings", [f"{named} {remedy}"] * bool(settings.keys() & _CHANGING_EVERY_PIXEL))
        if settings:
            warn(f"{named} {remedy} If they change none of your images, all is well.")
    return call.run()


FAULT = Fault(
    id="vllm-settings",
    kind="wrong",
    trigger="Sampling with vLLM, after setting max_pixels or the like on the processor.",
    effect="vLLM resizes or normalises the images in another way than the loss does.",
    remedy="A colocated engine gets the trainer's settings. With a server, the run stops where they matter.",
    affects={"trl": ">=0.20", "vllm": ">=0.10"},
    feature=VLLM,
    harms=Subject.sees_images,
    requires=["vllm-prompts"],
    fixes=[
        *at_the_engine(send_the_image_settings, places.Vllm.SETTINGS),
        AtTrainer("planning", around=refuse_what_a_server_cannot_get, place=places.AtRollout.VLLM_SETTINGS),
    ],
)
