"""DAPO's loss, the default, is a mean over the tokens of one optimizer step. TRL divides by another count.

It counts the whole rollout, also where that feeds several steps or a part of one, and the tokens that
`mask_truncated_completions` has taken out. Liger's loss counts the micro-batch, and then averages those means.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault
from vlfix._engine.stack import is_loaded_within
from vlfix._seams import places
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.parts import names_in_effect, uses_liger
from vlfix._seams.trainers.specs import GRPO
from vlfix._seams.upstream import Tensor, Trainer

_COUNT = "num_items_in_batch"
_COUNTING_LOSSES = ("dapo", "cispo", "vespo")


def _is_before(release: str) -> bool:
    return not is_loaded_within("trl", f">={release}")


def _uses_the_count(trainer: Trainer) -> bool:
    return trainer.loss_type in _COUNTING_LOSSES


def _tokens_of_all_ranks(trainer: Trainer, batch: dict[str, Any]) -> Tensor:
    return trainer.accelerator.gather((batch["completion_mask"] * batch.get("tool_mask", 1)).sum()).sum().clamp(min=1)


def count_what_is_trained_on(call: Call, batch: dict[str, Any]) -> dict[str, object]:
    if _uses_the_count(call.instance) and call.instance.mask_truncated_completions and _COUNT in batch:
        counted, batch[_COUNT] = batch[_COUNT], _tokens_of_all_ranks(call.instance, batch)
        acted(__name__, batch[_COUNT] != counted)
    return batch


def _share_of_one_step(trainer: Trainer) -> float:
    return float(trainer.current_gradient_accumulation_steps / trainer.args.steps_per_generation)


def _takes_the_share_itself(trainer: Trainer) -> bool:
    """Says whether a subclass has fixed this fault in its own loss."""
    return any("steps_per_generation" in names_in_effect(trainer, name) for name in ("compute_loss", "_compute_loss"))


def count_one_step(call: Call) -> object:
    trainer, batch = call.instance, call.get("inputs")
    if not trainer.model.training or not _uses_the_count(trainer) or _COUNT not in batch:
        return call.run()
    share, steps = _share_of_one_step(trainer), trainer.current_gradient_accumulation_steps
    if uses_liger(trainer):
        if _is_before("1.11") and (steps, share) != (1, 1):
            acted(__name__)
            return call.run() * (_tokens_of_all_ranks(trainer, batch) * steps / (batch[_COUNT] * share))
    elif _is_before("1.9.1") and share != 1 and not _takes_the_share_itself(trainer):
        acted(__name__)
        call.set("inputs", batch | {_COUNT: batch[_COUNT] * share})
    return call.run()


def _counts_other_tokens(trainer: Any, _: object) -> bool:
    options = trainer.args
    is_one_step = options.steps_per_generation == options.gradient_accumulation_steps
    is_as_counted = is_one_step and not options.mask_truncated_completions and not uses_liger(trainer)
    return options.loss_type in _COUNTING_LOSSES and not is_as_counted


FAULT = Fault(
    id="loss-denominator",
    kind="wrong",
    trigger="Using the default loss with steps_per_generation, mask_truncated_completions or Liger.",
    setting="steps_per_generation or masked completions",
    effect="The loss is divided by the wrong number of tokens, so the gradient has the wrong size.",
    remedy="It is divided by the tokens that one optimizer step trains on.",
    affects={"trl": ">=0.22,<1.11"},
    requires=["accumulation-scale", "reward-scaling"],
    trainers=[GRPO.name],
    upstream=["https://github.com/huggingface/trl/issues/6024"],
    follows_copies=False,
    evidence=_counts_other_tokens,
    fixes=[
        AtTrainer("rollout", after=count_what_is_trained_on, place=places.AtRollout.LOSS_DENOMINATOR),
        AtTrainer("loss", around=count_one_step, place=places.Loss.DENOMINATOR, reads=("loss_type",)),
    ],
)
