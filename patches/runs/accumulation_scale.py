"""The trainer divides the loss by the number of accumulation steps, and then accelerate divides it again.

Other releases tell accelerate that there is one step, since `Trainer` does the accumulating. The logged loss is right.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._seams.upstream import Module, Trainer

_FIXED = "_vlfix_divides_once"


def _divide_once(trainer: Trainer) -> None:
    if not trainer.is_deepspeed_enabled:  # accelerate leaves DeepSpeed's loss alone
        acted(__name__, trainer.accelerator.gradient_accumulation_steps != 1)
        trainer.accelerator.gradient_accumulation_steps = 1
    setattr(trainer, _FIXED, True)


def divide_once(call: Call, result: None) -> None:
    _divide_once(call.instance)


def catch_up(_: Module, trainer: Trainer | None) -> None:
    if trainer is not None and not hasattr(trainer, _FIXED):
        _divide_once(trainer)


FAULT = Fault(
    id="accumulation-scale",
    kind="wrong",
    trigger="Training with gradient_accumulation_steps above 1.",
    setting="gradient accumulation",
    effect="With N accumulation steps the gradient is N times too small, so clipping and SGD steps are off.",
    remedy="The loss is divided by N once.",
    affects={"transformers": ">=5.2,<5.5.4"},
    catch_up=catch_up,
    fixes=[Wrap("transformers.trainer:Trainer.create_accelerator_and_postprocess", after=divide_once)],
)
