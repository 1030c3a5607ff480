"""How the trainer's processor differs from the one that vLLM loads from the model's folder."""

from vlfix._seams.trainers.image_options import image_options, option_names
from vlfix._seams.trainers.parts import bare_model
from vlfix._seams.trainers.state import once_per_trainer
from vlfix._seams.upstream import Trainer


@once_per_trainer
def _saved_in(trainer: Trainer, folder: str) -> dict[str, object]:
    return type(trainer.processing_class.image_processor).from_pretrained(folder).to_dict()


def _as_saved(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value


def settings_unlike(trainer: Trainer, folder: str) -> dict[str, object]:
    """Returns the trainer's image settings, its `chat_template_kwargs` included, that differ from the folder's."""
    ours, saved = trainer.processing_class.image_processor, _saved_in(trainer, folder)
    names, given = option_names(ours), ours.to_dict() | image_options(trainer)
    return {
        name: value for name, value in given.items() if name in names and _as_saved(value) != _as_saved(saved.get(name))
    }


def settings_for_vllm(trainer: Trainer) -> dict[str, object]:
    """Returns the image settings to pass to vLLM."""
    # An option that equals the saved value is passed on too, since the processor may have another default for it.
    return settings_unlike(trainer, bare_model(trainer).name_or_path) | image_options(trainer)
