"""TRL finds the loss's images in the dataset's columns, or in its own encoding of the prompts.

With a `rollout_func`, and on releases that read only the columns, an image inside a message is in neither. Before
0.25, and in online DPO, the rollout reads only the columns too, so there such an image is moved into the column.
"""

from collections.abc import Sequence

from vlfix._engine.records import Fault
from vlfix._engine.stack import is_loaded_within, version_of
from vlfix._seams import places
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.batch_forms import form_of
from vlfix._seams.trainers.media_route import media_route
from vlfix._seams.trainers.parts import is_online_dpo, sees_images
from vlfix._seams.trainers.ranks import stop_together
from vlfix._seams.trainers.rollout import Rollout
from vlfix._seams.trainers.row_edits import edit_rows
from vlfix._seams.trainers.rows import Row, images_of, is_a_conversation
from vlfix._seams.trainers.samples import sample_of, source_of, with_empty_slots
from vlfix._seams.trainers.specs import spec_of
from vlfix._seams.upstream import Trainer

ID = "inline-pictures"


def _reads_only_columns(trainer: Trainer) -> bool:
    return is_loaded_within("trl", "<0.25") or is_online_dpo(trainer)


def has_images_that_trl_misses(rollout: Rollout) -> bool:
    trainer = rollout.trainer
    shown, in_columns = (sample.media("image") for sample in rollout.samples), map(images_of, rollout.rows)
    if _reads_only_columns(trainer) or sum(map(len, shown)) <= sum(map(len, in_columns)):
        return False
    return getattr(trainer, "rollout_func", None) is not None or not form_of(trainer).scores_the_prompts_images(trainer)


def _inline_images(row: Row) -> list[object]:
    """Returns all of the row's images in order, or nothing if a column has one for each place in the prompt."""
    if not is_a_conversation(row.get("prompt")):
        return []
    images = [source_of(part) for part in sample_of(row["prompt"], images_of(row)).media("image")]
    return images if len(images) > len(images_of(row)) and not any(image is None for image in images) else []


def move_images_to_the_column(trainer: Trainer, rows: Sequence[Row]) -> list[Row]:
    if not sees_images(trainer) or not _reads_only_columns(trainer):
        return []
    inline = list(map(_inline_images, rows))
    images = [found or images_of(row) for row, found in zip(rows, inline, strict=True)]
    takes_lists = is_loaded_within("trl", ">=0.24") and not is_online_dpo(trainer)
    complaints = [
        f"a prompt has {len(found)} images, and the {spec_of(trainer).name} of TRL {version_of('trl')} takes "
        "exactly one in every row. Give each row one image, or use the GRPOTrainer of TRL 0.24 or later."
        for found in images
        if any(inline) and len(found) != 1 and not takes_lists
    ]
    stop_together(trainer, ID, complaints)
    if not any(inline):
        return []
    cells: list[Row] = [{"images": found} if takes_lists else {"image": found[0]} for found in images]
    prompts = [
        {"prompt": with_empty_slots(row["prompt"])} if found else {} for row, found in zip(rows, inline, strict=True)
    ]
    return [{**column, **prompt} for column, prompt in zip(cells, prompts, strict=True)]


FAULT = Fault(
    id=ID,
    kind="wrong",
    trigger="Putting images inside a prompt's messages, with a rollout_func, online DPO or an older TRL.",
    setting="images inside messages",
    effect="The loss never sees the images inside a prompt, and before TRL 0.25 neither does the rollout.",
    remedy="The model gets the images of the whole prompt.",
    affects={"trl": ">=0.20"},
    harms=Subject.sees_images,
    stock_runs=(),
    requires=["skipped-batches"],
    fixes=[
        *media_route(has_images_that_trl_misses, place=places.AtRollout.MISSED_IMAGES),
        *edit_rows(move_images_to_the_column, places.AtRollout.INLINE_IMAGES),
    ],
)
