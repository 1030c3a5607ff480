"""GRPO divides an evaluation's loss by `current_gradient_accumulation_steps`, which only a training step sets."""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.specs import GRPO


def count_as_a_step_would(call: Call) -> None:
    trainer = call.instance
    if not trainer.model.training and not hasattr(trainer, "current_gradient_accumulation_steps"):
        acted(__name__, trainer.loss_type != "dapo")
        trainer.current_gradient_accumulation_steps = trainer.args.gradient_accumulation_steps


FAULT = Fault(
    id="first-evaluation",
    kind="crash",
    trigger="Evaluating before the first step, with another loss_type than dapo.",
    setting="eval_on_start",
    effect="An evaluation before the first step crashes, looking for a number that the step would have set.",
    remedy="It gets the number that later evaluations have.",
    affects={"trl": ">=0.22,<0.28"},
    stock_runs=(),
    trainers=[GRPO.name],
    errors=["object has no attribute 'current_gradient_accumulation_steps'"],
    fixes=[AtTrainer("batches", prepare=count_as_a_step_would, reads=("loss_type",))],
)
