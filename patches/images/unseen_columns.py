"""A trainer gives the model only the columns that it knows by name, and none at all when it has only a tokenizer.

Media in any other column are silently left out. The run stops after the rewards, which may turn out to read the column.
"""

import contextlib
import re
from dataclasses import dataclass, field
from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.messages import warn
from vlfix._engine.records import Fault, Wrap
from vlfix._engine.stack import is_loaded_within
from vlfix._seams import places
from vlfix._seams.generate import GENERATE
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.columns import first_medium, named_by_the_rewards
from vlfix._seams.trainers.parts import bare_model, has_environments, is_online_dpo, sees_images
from vlfix._seams.trainers.planning import PLAN
from vlfix._seams.trainers.ranks import from_all_ranks, stop_together
from vlfix._seams.trainers.rollout import current_rollout, rollout_by
from vlfix._seams.trainers.rows import Row, images_of, rows_of
from vlfix._seams.trainers.samples import Sample, sample_of
from vlfix._seams.trainers.specs import spec_of
from vlfix._seams.trainers.state import once_per_trainer, state_of
from vlfix._seams.trainers.tickets import are_tickets
from vlfix._seams.trainers.unseen import Unseen, unseen_in
from vlfix._seams.upstream import Trainer
from vlfix.patches.images._column_readers import named_by_a_subclass, noting_reads

ID = "unseen-columns"
_MEDIA_INPUTS = ("pixel", "image_", "images", "_embeds", "_features")


@dataclass
class _Evidence:
    kinds: set[str]
    """The kinds of media that a column may be meant to show to this model."""
    read: set[str] = field(default_factory=set)
    """The columns that a reward has been seen to read."""
    rows: list[Row] = field(default_factory=list)
    model_got_media: bool = False


@once_per_trainer
def _evidence_of(trainer: Trainer) -> _Evidence:
    subject = Subject(bare_model(trainer))
    kinds = {"image", "video"} if subject.sees_images() else set()
    return _Evidence(kinds | ({"audio"} if subject.takes("audio", "input_features") else set()))


def _image_column(trainer: Trainer, row: Row) -> str:
    """Returns the column that the trainer reads. Before 0.24, `images` is a matter for ignored-images."""
    return "images" if "images" in row and not is_online_dpo(trainer) else "image"


def _unseen_without_a_processor(row: Row) -> list[Unseen]:
    sample = sample_of(row.get("prompt"), [])
    inline = [Unseen("prompt", kind, is_certain=True, is_awaited=True) for kind in sample.kinds]
    column = "images" if "images" in row else "image"
    in_a_column = [Unseen(column, "image", is_certain=True)] if first_medium(row.get(column)) else []
    return [*in_a_column, *inline, *unseen_in(row, Sample(), {"prompt", "image", "images"})]


def _unseen(trainer: Trainer, samples: list[Sample]) -> list[Unseen]:
    """Returns the columns with media that the model was not shown."""
    # `samples` are the final prompts, which a subclass or a tool may have added media to. They may be unknown.
    evidence, found = _evidence_of(trainer), []
    for place, row in enumerate(evidence.rows):
        if not sees_images(trainer):
            found += _unseen_without_a_processor(row)
            continue
        column = _image_column(trainer, row)
        taken = {"prompt", column, *["image"] * is_loaded_within("trl", "<0.24")}
        is_known = len(samples) == len(evidence.rows) and samples[place].kinds
        sample = samples[place] if is_known else sample_of(row.get("prompt"), images_of({column: row.get(column)}))
        found += unseen_in(row, sample, taken)
    return [unseen for unseen in dict.fromkeys(found) if unseen.kind in evidence.kinds]


def _complaint(trainer: Trainer, unseen: Unseen) -> str:
    name = spec_of(trainer).name
    held = f"the column `{unseen.column}` holds {'audio' if unseen.kind == 'audio' else unseen.kind + 's'}"
    if not sees_images(trainer):
        return (
            f"{held}, and processing_class is a {type(trainer.processing_class).__name__}, so the model never sees "
            "them. Pass the model's processor, from AutoProcessor.from_pretrained."
        )
    if is_online_dpo(trainer):
        remedy = "Give each row one image, in a column named `image`"
    elif unseen.kind == "image":
        remedy = "Put a row's image in a column named `image`, or its list of images in `images`"
    else:
        remedy = f'Put each in its prompt, as a part {{"type": "{unseen.kind}", "{unseen.kind}": ...}}'
    return f"{held}, which {name} never shows to the model and no reward reads. {remedy}, or remove the column."


def _has_media(inputs: Any) -> bool:
    given = [name for name, value in inputs.items() if hasattr(value, "shape") and not are_tickets(value)]
    return any(word in name for name in given for word in _MEDIA_INPUTS)


def _conclude(trainer: Trainer, samples: list[Sample]) -> None:
    evidence = _evidence_of(trainer)
    found = _unseen(trainer, samples)
    if evidence.model_got_media and not any(sample.kinds for sample in samples) and not state_of(trainer).kinds:
        found = []  # the trainer has a route of its own
    gathered = from_all_ranks(trainer, [(found, evidence.read)])
    if not (found := list(dict.fromkeys(unseen for each, _ in gathered for unseen in each))):
        return
    evidence.read = evidence.read.union(*(read for _, read in gathered))
    read = evidence.read | named_by_the_rewards(trainer)
    handled = named_by_a_subclass(trainer) - {"prompt", "image", "images"}
    found = [each for each in found if each.column not in handled and (each.is_awaited or each.column not in read)]
    # A tool may fetch a row's image by its name.
    certain = [each for each in found if each.is_awaited or (each.is_certain and not getattr(trainer, "tools", None))]
    stop_together(trainer, ID, [_complaint(trainer, unseen) for unseen in certain])
    for unseen in found:
        if state_of(trainer).is_first(_conclude, unseen.column):
            warn(f"{_complaint(trainer, unseen)} If it is only a record, all is well.")


def _with_removed_columns(trainer: Trainer, rows: list[Row]) -> list[Row]:
    """Adds a stored dataset's first row, since `remove_unused_columns` drops columns before any row gets here."""
    dataset = trainer.train_dataset
    is_stored = type(dataset).__name__ == "Dataset" and getattr(dataset, "format", {}).get("type") != "custom"
    is_due = trainer.args.remove_unused_columns and is_stored and state_of(trainer).is_first(_with_removed_columns)
    return (
        [*rows, dataset[0]]
        if is_due and not any(sample_of(row.get("prompt"), images_of(row)).kinds for row in rows)
        else rows
    )


def _run_and_explain(call: Call) -> object:
    """Runs the rollout, and names the cause if it crashes for want of a processor."""
    # Some releases crash on a tokenizer beside images, with an error that names neither.
    try:
        return call.run()
    except (KeyError, TypeError) as error:
        is_of_images = not sees_images(call.instance) and re.search("pixel_values|'images'", str(error))
        if is_of_images and (found := _unseen(call.instance, [])):
            raise ValueError(f"vlfix: {_complaint(call.instance, found[0])}") from error
        raise


def check_the_columns(call: Call) -> object:
    trainer, rollout = call.instance, current_rollout(call.instance)
    evidence = _evidence_of(trainer)
    # An environment is given the whole row.
    if not rollout or not evidence.kinds or has_environments(trainer):
        return call.run()
    evidence.rows = _with_removed_columns(trainer, rows_of(call.get("inputs")))
    try:
        if is_online_dpo(trainer) and not trainer.reward_funcs:
            _conclude(trainer, [])
        batch = _run_and_explain(call)
        if not is_online_dpo(trainer):
            evidence.model_got_media |= _has_media(batch)
            _conclude(trainer, rollout.samples)
    finally:
        evidence.rows = []
    return batch


def watch_the_rewards(call: Call) -> object:
    trainer = call.instance
    evidence = _evidence_of(trainer)
    columns = {unseen.column for unseen in _unseen(trainer, [])} - evidence.read - {"prompt"}
    with noting_reads(trainer, columns, evidence.read) if columns else contextlib.nullcontext():
        rewards = call.run()
    if evidence.rows and is_online_dpo(trainer):  # its step goes on to the backward pass
        _conclude(trainer, [])
    return rewards


def note_the_models_inputs(call: Call) -> None:
    if rollout := rollout_by(call.instance):
        _evidence_of(rollout.trainer).model_got_media |= _has_media(call.kwargs)


FAULT = Fault(
    id=ID,
    kind="guard",
    trigger="Keeping media in a column that is not named image or images, or passing a tokenizer as processing_class.",
    effect="The model trains without those images or videos.",
    remedy="The run stops before that batch changes a weight, unless a reward reads the column.",
    affects={"trl": ">=0.20"},
    harms=Subject.sees_images,
    fixes=[
        *PLAN,
        *(
            AtTrainer(step, around=check_the_columns, place=places.Rollout.UNSEEN_COLUMNS)
            for step in ("rollout", "pairs")
        ),
        AtTrainer("rewards", around=watch_the_rewards, place=places.Rewards.UNSEEN_COLUMNS, reads=("reward_funcs",)),
        Wrap(GENERATE, check=note_the_models_inputs),
    ],
)
