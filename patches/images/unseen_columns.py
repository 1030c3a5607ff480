"""A trainer gives the model only the columns that it knows by name. Pictures in any other are silently left out."""

from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.messages import warn
from vlfix._engine.records import Fault
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.adapters import AtTrainer, sees_images, state_of
from vlfix._seams.trainers.columns import media_in, named_by_the_rewards
from vlfix._seams.trainers.planning import PLAN
from vlfix._seams.trainers.rollout import current_rollout


def warn_of_unseen_columns(call: Call) -> Any:
    trainer, rollout = call.instance, current_rollout(call.instance)
    has_own_way = getattr(trainer, "rollout_func", None) or getattr(trainer, "environments", None)
    if rollout is None or has_own_way or not sees_images(trainer):
        return call.run()
    known = ["images", "image"] if call.accepts("prompts") else ["image"]
    skipped = {
        next((name for name in known if name in rollout.rows[0]), None),
        "prompt",
        *named_by_the_rewards(trainer),
    }
    skipped |= {"images"} if call.accepts("inputs") and not call.accepts("model") else set()  # for ignored-images
    for row, sample in zip(rollout.rows, rollout.samples, strict=False):
        for name, cell in row.items():
            kind = None if name in skipped else media_in(cell)
            # Beside a picture that the model does see, a path or a mask is most likely a record of it.
            if kind and not sample.media("image" if kind == "pictures" else "video"):
                _warn_once(trainer, name, kind, known[0])
    return call.run()


def _warn_once(trainer: Any, column: str, kind: str, known: str) -> None:
    if state_of(trainer).is_first(f"unseen-columns {column}"):
        inline = 'Put each in its prompt, as a part {"type": "video", "video": ...}'
        remedy = f"Rename it to `{known}`" if kind == "pictures" else inline
        warn(
            f"the column `{column}` holds {kind}, which {type(trainer).__name__} never shows to the model. {remedy}. "
            "If only a reward is meant to read it, name it among that function's parameters."
        )


FAULT = Fault(
    id="unseen-columns",
    kind="guard",
    trigger="Keeping pictures in a column that is not named image or images, or videos in any column.",
    effect="The model trains without the pictures or videos of a column that the trainer does not know.",
    remedy="One warning names the column, and what to do.",
    affects={"trl": ">=0.20"},
    harms=Subject.sees_pictures,
    fixes=[*PLAN, AtTrainer("planning", around=warn_of_unseen_columns, order=-85)],
)
