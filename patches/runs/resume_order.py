"""TRL's sampler draws each epoch's order from a generator that no checkpoint holds.

A run that resumes in a later epoch gets the first epoch's order again, so it repeats some rows and misses others.
"""

import json
from pathlib import Path
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.parts import is_online_dpo
from vlfix._seams.trainers.specs import BATCHED, RESUMING, is_online
from vlfix._seams.trainers.state import state_of
from vlfix._seams.training import TRAINER
from vlfix._seams.upstream import Trainer


def note_the_epoch(call: Call) -> None:
    trainer, folder = call.instance, call.get("resume_from_checkpoint")
    if not is_online(trainer) or is_online_dpo(trainer):
        return
    path = Path(folder or "") / "trainer_state.json"
    saved = json.loads(path.read_bytes()) if folder and path.exists() and not trainer.args.ignore_data_skip else {}
    state_of(trainer).past_epochs = int((saved.get("epoch") or 0) + 1e-9)


def draw_the_past_epochs(call: Call, sampler: Any) -> object:
    import torch

    if getattr(sampler, "shuffle", False) and not hasattr(sampler, "set_epoch"):
        acted(__name__, state_of(call.instance).past_epochs > 0)
        for _ in range(state_of(call.instance).past_epochs):
            torch.randperm(sampler.num_samples, generator=sampler.generator)
    return sampler


def _has_resumed_in_a_later_epoch(trainer: Trainer, _: object) -> bool:
    is_first_step = state_of(trainer).is_first(_has_resumed_in_a_later_epoch)
    return is_first_step and (trainer.state.epoch or 0) + 1e-9 >= 1 and getattr(trainer, "shuffle_dataset", True)


FAULT = Fault(
    id="resume-order",
    kind="wrong",
    trigger="Resuming after the first epoch.",
    effect="A resumed run shuffles its rows as the first epoch did, so it repeats some and misses others.",
    remedy="The sampler draws the earlier epochs' orders first.",
    affects={"trl": ">=0.20,<1.21"},
    requires=["resume-weights"],
    trainers=BATCHED,
    feature=RESUMING,
    evidence=_has_resumed_in_a_later_epoch,
    fixes=[
        Wrap(f"{TRAINER}._inner_training_loop", check=note_the_epoch, needs=("resume_from_checkpoint",)),
        AtTrainer("sampler", after=draw_the_past_epochs),
    ],
)
