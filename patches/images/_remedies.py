"""What the watch says of each way in which a run can be blind, and how to mend it in that trainer."""

from collections.abc import Iterable

from vlfix._engine.stack import is_loaded_within, version_of
from vlfix._seams.trainers.columns import KIND_IN
from vlfix._seams.trainers.parts import bound_class_of, is_online_dpo, sees_images
from vlfix._seams.trainers.rows import CONVERSATIONS
from vlfix._seams.trainers.specs import GRPO, find_spec
from vlfix._seams.trainers.state import state_of
from vlfix._seams.trainers.unseen import ALONE, FURTHER, Column
from vlfix._seams.upstream import Trainer

_NOUNS = {"image": "images", "video": "videos", "audio": "audio"}
_STEPS_WITH_ROWS = ("batches", "rollout", "pairs", "planning", "offline loss")


def _is_ignored_by_this_trl(trainer: Trainer, column: Column) -> bool:
    if find_spec(trainer) is not GRPO or column.name not in ("image", "images"):
        return False
    return is_loaded_within("trl", "<0.24" if column.name == "images" else "<0.20")


def fault_for(trainer: Trainer, columns: Iterable[Column]) -> str:
    """Returns the id whose `skip` lets this run go on."""
    return "ignored-images" if any(_is_ignored_by_this_trl(trainer, each) for each in columns) else "unseen-columns"


def cannot_pass_on(trainer: Trainer, column: Column) -> bool:
    return _is_ignored_by_this_trl(trainer, column) or bool(find_spec(trainer) and not sees_images(trainer))


def is_certain(trainer: Trainer, column: Column) -> bool:
    """Says whether the run is wrong if no reward reads the column."""
    if getattr(trainer, "tools", None) and column.name not in (*KIND_IN, *CONVERSATIONS):
        return False  # a tool may fetch a row's image by its name
    if column.role != FURTHER or not (spec := find_spec(trainer)):
        return column.role == ALONE
    # The tower has run. Only TRL's own code is known to leave a further image out.
    methods = [method.name for method in spec.methods if method.step in _STEPS_WITH_ROWS]
    bases = type(trainer).__mro__
    is_overridden = any(name in vars(cls) for cls in bases[: bases.index(bound_class_of(trainer))] for name in methods)
    has_trls_collator = getattr(trainer.data_collator, "__module__", "").startswith("trl.")
    return has_trls_collator and not is_overridden and not getattr(trainer, "rollout_func", None)


def _remedy(trainer: Trainer, kind: str, column: str = "") -> str:
    spec = find_spec(trainer)
    if state_of(trainer).what_moved:
        return "Upgrade vlfix, or install releases that it has been tested on."
    if not spec:
        return "Have the collator and the loss pass them to the model, or use a trainer that does, such as DPOTrainer."
    if not sees_images(trainer):
        given = type(trainer.processing_class).__name__
        return f"processing_class is a {given}. Pass the model's processor, from AutoProcessor.from_pretrained."
    if is_online_dpo(trainer):
        return "Give each row one image, in a column named `image`."
    if not spec.is_online and column in ("", *CONVERSATIONS):
        return (
            "Check the collator. TRL's needs vlfix.apply() first, and for a stream an `images` column, even if empty."
        )
    if column in ("", "image", "images", *CONVERSATIONS) and kind != "audio":
        return "Check `remove_unused_columns`, and that each method which you override passes them on."
    if kind == "image":
        return "Put a row's image in a column named `image`, or its list of images in `images`."
    return f'Put each in its prompt, as a part {{"type": "{kind}", "{kind}": ...}}.'


def of_a_column(trainer: Trainer, column: Column) -> str:
    if not _is_ignored_by_this_trl(trainer, column):
        return (
            f"the column `{column.name}` holds {_NOUNS[column.kind]}, which {type(trainer).__name__} never shows to "
            f"the model and no reward reads. {_remedy(trainer, column.kind, column.name)} If the model is not meant "
            "to see them, remove them."
        )
    if is_loaded_within("trl", ">=0.20"):
        return (
            f"TRL {version_of('trl')} ignores the `images` column, and would train without the images. "
            "Put one image for each row in a column named `image`, or install TRL 0.24 or later."
        )
    return (
        f"the dataset has images, but the GRPOTrainer of TRL {version_of('trl')} passes only text to the "
        "model. Install TRL 0.20 or later (with transformers 4.53.2 or later), or a trainer that takes images."
    )


def of_placeholders(trainer: Trainer, kind: str) -> str:
    return (
        f"the ids that {type(trainer).__name__} trains on hold {kind} placeholders, and its loss gives the model no "
        f"{_NOUNS[kind]} for them. {_remedy(trainer, kind)}"
    )


def of_a_reward_model(name: str) -> str:
    return (
        f"the rows hold media, and the reward model, a {name}, is given only their text. Call it from a reward "
        "function of your own, which encodes each row's media with its processor."
    )


def of_names(column: str) -> str:
    return (
        f"every row's `{column}` is an address or the name of a missing file, and the model has been shown no media. "
        "To train on them, load them into a column named `images` or `videos`."
    )
