"""The probe of resume-optimizer. It uses the stand-in that starts FSDP on a CPU."""

import functools
import tempfile
from collections.abc import Iterator
from typing import Any

import torch

from vlfix._lab.case import Case, case, relative_gap
from vlfix._lab.installed_trl import TAKES_IMAGE_LISTS
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.resuming import trainer_in
from vlfix._lab.stand_ins import sharding
from vlfix._lab.steps.mixed_ranks import whole_weights
from vlfix._lab.steps.rounding import flat
from vlfix._lab.steps.written import saved_model


def _move(family: str, kind: str, folder: str, checkpoint: str | None, _rank: int) -> list[float]:
    settings: Any = sharding.arguments(kind, saves_shards=True) | {"per_device_train_batch_size": 2}
    trainer: Any = trainer_in(folder, family, max_steps=2, save_steps=1, **settings)
    before = flat(trainer.model.parameters())
    trainer.train(resume_from_checkpoint=checkpoint)
    return (flat(whole_weights(trainer).values()) - before).tolist()


def _against_the_whole_run(family: str, kind: str) -> float:
    saved_model(family)  # before the ranks start, which would both write it
    with tempfile.TemporaryDirectory() as folder:
        move = functools.partial(_move, family, kind, folder)
        whole, resumed = (on_two_ranks(functools.partial(move, start))[0] for start in (None, f"{folder}/checkpoint-1"))
    return relative_gap(torch.tensor(resumed), torch.tensor(whole))


def cases() -> Iterator[Case]:
    for kind in ("fsdp1", "fsdp2") if TAKES_IMAGE_LISTS else ():
        yield case(_against_the_whole_run, "qwen2_5_vl", kind)
