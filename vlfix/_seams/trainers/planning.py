"""Notes each row's media once the prompts are final, and which kinds of media the other ranks have."""

from typing import Any

from vlfix._engine.call import Call
from vlfix._seams.trainers.adapters import AtTrainer, sees_images, state_of
from vlfix._seams.trainers.rollout import FOLLOW_ROLLOUTS, Rollout, current_rollout
from vlfix._seams.trainers.rows import images_of
from vlfix._seams.trainers.samples import sample_of


def share_kinds(rollout: Rollout) -> None:
    """Tells all ranks which kinds of media each row has. Every rank must call it at the same point."""
    trainer, rows = rollout.trainer, {sample.kinds for sample in rollout.samples}
    if trainer.accelerator.num_processes > 1:
        from accelerate.utils import gather_object

        rows = set(gather_object(list(rows)))
    rollout.kinds = rollout.kinds.union(*rows)
    state_of(trainer).kinds_of_rows |= rows


def _note_the_samples(call: Call) -> Any:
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
    return result


PLAN = (*FOLLOW_ROLLOUTS, AtTrainer("planning", around=_note_the_samples, order=-90))
"""Fills in `Rollout.samples` and `TrainerState.kinds`."""
