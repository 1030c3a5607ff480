"""The forms in which TRL's online trainers carry a batch's media from the rollout to the loss."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.stack import is_loaded_within
from vlfix._seams.trainers import tickets
from vlfix._seams.trainers.parts import names_in_the_rollout
from vlfix._seams.trainers.pixels import MEDIA_KEYS
from vlfix._seams.trainers.rollout import Rollout
from vlfix._seams.trainers.specs import WITH_IMAGE_LISTS, spec_of
from vlfix._seams.upstream import Trainer


class BatchForm(ABC):
    media_key: str
    """The name under which a batch has its media, or their tickets."""
    keeps_the_processors_tensors: bool
    """TRL then slices the pixels by guessing their layout, and reads the token types as the processor padded them."""

    @abstractmethod
    def media_of(self, call: Call) -> Any:
        """Returns what stands for a scoring call's media: pixels, tickets, each row's list of images, or None."""

    @abstractmethod
    def images_in(self, batch: Mapping[str, Any]) -> Any:
        """Returns each row's list of images, or their tickets, where a batch has such lists."""

    @abstractmethod
    def give_tickets(self, call: Call, issued: Any) -> None:
        """Replaces the media arguments of a scoring call with these tickets."""

    @abstractmethod
    def has_the_rollouts_media(self, call: Call, rollout: Rollout) -> bool:
        """Says whether a scoring call has the media that TRL gives its own passes over this rollout."""

    @abstractmethod
    def scores_the_prompts_images(self, trainer: Trainer) -> bool:
        """Says whether the loss gets the images that the rollout found in the prompts, and not only the columns'."""


class _Tensors(BatchForm):
    """Up to TRL 1.20, the rollout encodes the images once more, and the batch holds some of the processor's outputs."""

    media_key, keeps_the_processors_tensors = "pixel_values", True

    def media_of(self, call: Call) -> Any:
        return call.get("pixel_values")

    def images_in(self, batch: Mapping[str, Any]) -> None:
        return None

    def give_tickets(self, call: Call, issued: Any) -> None:
        for name in [name for name in MEDIA_KEYS if call.get(name) is not None]:
            call.set(name, None)
        call.set("pixel_values", issued)
        if call.accepts("num_images") or "num_images" in call.kwargs:  # TRL cuts `pixel_values` into rows by it
            call.set("num_images", [1] * len(issued))

    def has_the_rollouts_media(self, call: Call, rollout: Rollout) -> bool:
        pixels = call.get("pixel_values")
        if pixels is not None:
            return tickets.are_tickets(pixels) or not rollout.has_tickets_for_the_loss
        # TRL names `num_images` even when it is None.
        return "num_images" in call.kwargs and (call.accepts("pixel_values") or call.parameters.takes_any_keyword)

    def scores_the_prompts_images(self, trainer: Trainer) -> bool:
        return "tool_images" in names_in_the_rollout(trainer)


class _ImageLists(BatchForm):
    """From TRL 1.21, the batch holds each row's images, and the trainer encodes them for each call of the model."""

    media_key, keeps_the_processors_tensors = "images", False

    def media_of(self, call: Call) -> Any:
        # Distillation encodes the images before the call, and passes the result as `image_inputs`.
        return (call.get("image_inputs") or {}).get("pixel_values", call.get("images"))

    def images_in(self, batch: Mapping[str, Any]) -> Any:
        return batch.get("images")

    def give_tickets(self, call: Call, issued: Any) -> None:
        if call.accepts("image_inputs"):
            call.set("image_inputs", {"pixel_values": issued})
        else:
            call.set("images", issued)

    def has_the_rollouts_media(self, call: Call, rollout: Rollout) -> bool:
        images = call.get("images")
        has_media = tickets.are_tickets(images) or any(images or ())
        return has_media or ("images" in call.kwargs and not rollout.has_images_for_the_loss)

    def scores_the_prompts_images(self, trainer: Trainer) -> bool:
        return spec_of(trainer).method("tools") is not None  # RLOO scores the columns' images


TENSORS, IMAGE_LISTS = _Tensors(), _ImageLists()


def form_of(trainer: object) -> BatchForm:
    # On an older TRL, a subclass may have a helper of that name.
    has_lists = hasattr(trainer, "_get_image_inputs") and is_loaded_within("trl", WITH_IMAGE_LISTS)
    return IMAGE_LISTS if has_lists else TENSORS
