"""Notes each row's media once the prompts are final, and which kinds of media the other ranks have."""

from typing import Any

from vlfix._engine.call import Call
from vlfix._seams.trainers.adapters import AtTrainer, sees_images, state_of
from vlfix._seams.trainers.rollout import FOLLOW_ROLLOUTS, current_rollout
from vlfix._seams.trainers.rows import images_of
from vlfix._seams.trainers.samples import sample_of


def share_kinds(trainer: Any, kinds: set[str]) -> None:
    """Every rank must call it at the same point."""
    if trainer.accelerator.num_processes > 1:
        from accelerate.utils import gather_object

        kinds = set(gather_object(sorted(kinds)))
    state_of(trainer).kinds |= kinds


def _note_the_samples(call: Call) -> Any:
    rollout, trainer = current_rollout(call.instance), call.instance
    if rollout is None or not sees_images(trainer):
        return call.run()
    options = dict(getattr(trainer, "chat_template_kwargs", None) or {})
    options |= {name: value for name in ("chat_template", "tools") if (value := getattr(trainer, name, None))}
    prompts = call.get("prompts") or [row.get("prompt") for row in rollout.rows]
    rows = rollout.rows if call.accepts("prompts") else [{"image": row.get("image")} for row in rollout.rows]
    columns = list(map(images_of, rows)) if len(prompts) == len(rows) else [[]] * len(prompts)
    rollout.samples = [sample_of(prompt, images, **options) for prompt, images in zip(prompts, columns, strict=True)]
    share_kinds(trainer, {kind for sample in rollout.samples for kind in sample.kinds})
    result = call.run()
    rollout.is_sampled = True
    return result


PLAN = (*FOLLOW_ROLLOUTS, AtTrainer("planning", around=_note_the_samples, order=-90))
"""Fills in `Rollout.samples` and `TrainerState.kinds`."""
