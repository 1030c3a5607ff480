"""Notes each row's media once the prompts are final, and which kinds of media the other ranks have."""

import itertools

from vlfix._engine.call import Call
from vlfix._seams import places
from vlfix._seams.trainers.binding import AtTrainer, InOverrides
from vlfix._seams.trainers.parts import sees_images
from vlfix._seams.trainers.ranks import from_all_ranks
from vlfix._seams.trainers.rollout import FOLLOW_ROLLOUTS, Rollout, current_rollout
from vlfix._seams.trainers.rows import images_of
from vlfix._seams.trainers.samples import sample_of
from vlfix._seams.trainers.state import state_of


def share_kinds(rollout: Rollout) -> None:
    """Tells all ranks which kinds of media each row has. Every rank must call it at the same point."""
    trainer = rollout.trainer
    rows = set(from_all_ranks(trainer, list({sample.kinds for sample in rollout.samples})))
    rollout.kinds = rollout.kinds.union(*rows)
    state_of(trainer).kinds_of_rows |= rows


def _note_the_samples(call: Call) -> object:
    rollout, trainer = current_rollout(call.instance), call.instance
    if rollout is None or not sees_images(trainer):
        return call.run()
    options = dict(getattr(trainer, "chat_template_kwargs", None) or {})
    options |= {name: value for name in ("chat_template", "tools") if (value := getattr(trainer, name, None))}
    prompts = call.get("prompts") or [row.get("prompt") for row in rollout.rows]
    rows = rollout.rows if call.accepts("prompts") else [{"image": row.get("image")} for row in rollout.rows]
    columns = list(map(images_of, rows)) if len(prompts) == len(rows) else [[]] * len(prompts)
    # A subclass may sample again, after it has changed the prompts.
    rollout.is_sampled, rollout.encoded_rows = False, 0
    rollout.samples = [sample_of(prompt, images, **options) for prompt, images in zip(prompts, columns, strict=True)]
    share_kinds(rollout)
    result = call.run()
    rollout.is_sampled = True
    for ids, sample in zip(_ids_of_rows(result), rollout.samples, strict=False):
        rollout.samples_by_ids.setdefault(ids, []).append(sample)
    return result


def _ids_of_rows(result: object) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Returns each row's prompt and completion, from the first two results of `_generate`."""
    parts = result[:2] if isinstance(result, tuple) else ()
    if len(parts) < 2 or not all(isinstance(rows, list) and rows and isinstance(rows[0], list) for rows in parts):
        return []
    return [(tuple(prompt), tuple(completion)) for prompt, completion in zip(*parts, strict=False)]


def _follow_the_rows(call: Call, result: object) -> object:
    """Puts the samples in the order of an overriding method's result."""
    # An override may sort the prompts, sample them in parts, or sample some again. Their ids say where each went.
    if rollout := current_rollout(call.instance):
        rows, known = _ids_of_rows(result), rollout.samples_by_ids
        if rows and all(ids in known for ids in rows):
            equals = {ids: itertools.cycle(known[ids]) for ids in rows}
            rollout.samples = [next(equals[ids]) for ids in rows]
    return result


PLAN = (
    *FOLLOW_ROLLOUTS,
    AtTrainer("planning", around=_note_the_samples, place=places.AtRollout.SAMPLES),
    InOverrides("planning", after=_follow_the_rows, place=places.AtRollout.SAMPLES, only_on={"trl": ">=0.24"}),
)
"""Fills in `Rollout.samples` and `RunState.kinds`."""
