"""The three choices of `scale_rewards` are mixed up: "group" scales nothing, and the others scale by the group."""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault
from vlfix._seams import places
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.specs import GRPO

# What this TRL must be told, to do what each name says. For "batch" it then logs the divisor and does not divide.
_TO_GET = {"group": "none", "none": "group", "batch": "group"}


def scale_as_named(call: Call) -> object:
    trainer, chosen = call.instance, call.instance.scale_rewards
    if chosen not in _TO_GET:
        return call.run()
    acted(__name__)
    trainer.scale_rewards = _TO_GET[chosen]
    try:
        batch = call.run()
    finally:
        trainer.scale_rewards = chosen
    if chosen == "batch":
        batch["advantages"] /= trainer._metrics["train" if trainer.model.training else "eval"]["reward_std"][-1] + 1e-4
    return batch


FAULT = Fault(
    id="reward-scaling",
    kind="wrong",
    trigger="Training with GRPOTrainer, whatever scale_rewards is.",
    setting="scale_rewards",
    effect="Advantages are divided by another standard deviation than the one chosen, or by none.",
    remedy="They are scaled as scale_rewards says.",
    affects={"trl": ">=0.22.0,<0.22.2"},
    trainers=[GRPO.name],
    follows_copies=False,
    fixes=[AtTrainer("rollout", around=scale_as_named, place=places.AtRollout.REWARD_SCALING, reads=("_metrics",))],
)
