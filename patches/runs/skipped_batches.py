"""RLOO counts each micro-batch twice, once when it hands it out and once after its backward pass.

It trains on every second one only, and samples anew twice as often.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault
from vlfix._seams import places
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.parts import names_in_effect
from vlfix._seams.trainers.specs import RLOO


def count_once(call: Call) -> object:
    trainer = call.instance
    step, batch = trainer._step, call.run()
    if "_step" in names_in_effect(trainer, "training_step"):  # 0.26.dev lacks it, and so may a subclass
        acted(__name__, trainer._step != step)
        trainer._step = step
    return batch


FAULT = Fault(
    id="skipped-batches",
    kind="wrong",
    trigger="Training with RLOOTrainer and gradient accumulation.",
    setting="RLOO with gradient accumulation",
    effect="RLOO never trains on every second micro-batch of a rollout.",
    remedy="Each micro-batch is counted once.",
    affects={"trl": ">=0.26,<0.27"},
    stock_runs=(),
    trainers=[RLOO.name],
    fixes=[AtTrainer("batches", around=count_once, place=places.Batches.COUNT_ONCE, reads=("_step",))],
)
