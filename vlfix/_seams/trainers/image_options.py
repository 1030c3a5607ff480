"""The image processor's options, and those among a trainer's `chat_template_kwargs`."""

from typing import Any

from vlfix._seams.models import names_used
from vlfix._seams.upstream import Trainer


def option_names(image_processor: Any) -> set[str]:
    options = getattr(getattr(image_processor, "valid_kwargs", None), "__annotations__", ())
    return {name for name in (*options, *image_processor.to_dict()) if not name.endswith(("_class", "_type"))}


def knows_pixel_bounds(cls: type) -> bool:
    """Says whether an image or video processor has `min_pixels` and `max_pixels` among its options."""
    options = getattr(getattr(cls, "valid_kwargs", None), "__annotations__", ())
    return "max_pixels" in options or any("max_pixels" in names_used(base, "__init__") for base in cls.__mro__[:-1])


def image_options(trainer: Trainer) -> dict[str, object]:
    given = dict(getattr(trainer, "chat_template_kwargs", None) or {})
    given |= given.get("processor_kwargs") or {}
    given |= given.get("images_kwargs") or {}
    # transformers writes `return_tensors` into the caller's own `processor_kwargs`.
    names = option_names(trainer.processing_class.image_processor) - {"return_tensors"} if given else ()
    return {name: value for name, value in given.items() if name in names}
