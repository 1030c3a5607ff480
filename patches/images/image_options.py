"""TRL gives `chat_template_kwargs` to the processor for the rollout, and encodes the loss's images without them."""

from dataclasses import replace
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault
from vlfix._seams import places
from vlfix._seams.models import Overlay
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.encoder import encoder_of
from vlfix._seams.trainers.encodings import PER_TOKEN
from vlfix._seams.trainers.image_options import image_options
from vlfix._seams.trainers.media_route import media_route
from vlfix._seams.trainers.rollout import Rollout
from vlfix._seams.trainers.rows import is_a_conversation
from vlfix._seams.trainers.samples import source_of
from vlfix._seams.trainers.specs import BATCHED
from vlfix._seams.trainers.state import state_of


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_are_equal, one, other))
    if hasattr(one, "shape"):
        return one.shape == getattr(other, "shape", None) and bool((one == other).all())
    return (one == other) is True


def _change_an_image(rollout: Rollout) -> bool:
    """Says whether the options change any image."""
    # An option may be the processor's own setting, or a limit that no image reaches. Then stock is right.
    encoder, earlier = encoder_of(rollout.trainer), list[Any]()
    for sample in rollout.samples:
        images = list(map(source_of, sample.media("image")))
        if images and not _are_equal(images, earlier):  # a group's rows follow each other
            plain = encoder.showing(*sample.media("image"))
            with_options = replace(plain, options={**plain.options, **rollout.trainer.chat_template_kwargs})
            outputs = [encoder.run([each]) for each in (plain, with_options)]
            media = [[output[name] for name in sorted(output.keys() - PER_TOKEN)] for output in outputs]
            if not _are_equal(*media):
                return True
        earlier = images
    return False


def has_image_options(rollout: Rollout) -> bool:
    """Says whether the loss needs the media route to get the rollout's image options."""
    # A `rollout_func` encodes its own prompts, with whichever options it likes.
    trainer = rollout.trainer
    if getattr(trainer, "rollout_func", None) or not image_options(trainer):
        return False
    rollout.needs_route_for_tools = True
    state = state_of(trainer)
    state.options_change_images = state.options_change_images or _change_an_image(rollout)
    return state.options_change_images and "image" in rollout.kinds


def join_the_processor_kwargs(call: Call) -> None:
    """From 1.21, TRL passes `processor_kwargs` of its own beside the user's, which Python refuses."""
    trainer = call.instance
    options = dict(getattr(trainer, "chat_template_kwargs", None) or {})
    if "processor_kwargs" not in options or not is_a_conversation(call.get("prompts")[0]):
        return
    users = options.pop("processor_kwargs") or {}

    def apply_chat_template(*args: Any, processor_kwargs: Any = None, **kwargs: Any) -> object:
        joined = {**users, **(processor_kwargs or {})}
        return trainer.processing_class.apply_chat_template(*args, processor_kwargs=joined, **kwargs)

    acted(__name__)
    processor = Overlay(trainer.processing_class, apply_chat_template=apply_chat_template)
    call.args[0] = Overlay(trainer, chat_template_kwargs=options, processing_class=processor)


FAULT = Fault(
    id="image-options",
    kind="wrong",
    trigger="Setting size, do_image_splitting or another image option in chat_template_kwargs.",
    setting="image options in chat_template_kwargs",
    effect="The rollout's images are processed with the options in chat_template_kwargs, and the loss's without.",
    remedy="The loss's images are encoded with the rollout's options.",
    affects={"trl": ">=0.25"},
    harms=Subject.sees_images,
    stock_runs=(),
    trainers=BATCHED,
    errors=["apply_chat_template() got multiple values for keyword argument 'processor_kwargs'"],
    fixes=[
        *media_route(has_image_options, place=places.AtRollout.IMAGE_OPTIONS),
        AtTrainer("tokenizing", prepare=join_the_processor_kwargs, needs=("prompts",)),
    ],
)
