"""Shares what only some ranks' rows show, and stops a run on all ranks at once."""

import uuid
from collections.abc import Sequence
from typing import TypeVar

from vlfix._engine.messages import warn
from vlfix._seams.models import uses_fsdp
from vlfix._seams.towers import kinds_taken
from vlfix._seams.upstream import Trainer

_Item = TypeVar("_Item")


def from_all_ranks(trainer: Trainer, items: Sequence[_Item]) -> list[_Item]:
    """Joins each rank's items. Every rank must call it at the same point."""
    if trainer.accelerator.num_processes == 1:
        return list(items)
    from accelerate.utils import gather_object

    return list(gather_object(list(items)))


class Poll:
    """Asks, once a step, whether any rank has something to say.

    A collective would make the host wait for its device, so it goes through the store on which the ranks first met.
    Every rank must make it, and ask it, at the same points.
    """

    def __init__(self, trainer: Trainer) -> None:
        from torch import distributed

        self._trainer, self._ranks, self._round, self._store = trainer, trainer.accelerator.num_processes, 0, None
        if self._ranks > 1 and distributed.is_initialized() and distributed.get_backend() != "mpi":
            name = from_all_ranks(trainer, [uuid.uuid4().hex])[0]  # a store outlives an elastic restart
            self._store = distributed.PrefixStore(f"vlfix/{name}", distributed.distributed_c10d._get_default_store())

    def any(self, is_true: bool) -> bool:
        if self._store is None:
            return any(from_all_ranks(self._trainer, [is_true]))
        self._round += 1
        ayes, arrived = divmod(self._store.add(f"{self._round}", 1 + (self._ranks + 1) * is_true), self._ranks + 1)
        if arrived == self._ranks:
            self._store.set(f"{self._round} ayes", str(ayes))
            for key in (f"{self._round - 1}", f"{self._round - 1} ayes"):
                self._store.delete_key(key)
        return self._store.get(f"{self._round} ayes") != b"0"


def is_in_lockstep(trainer: Trainer) -> bool:
    """Says whether every call of a module is a collective, as it is under ZeRO-3 and FSDP."""
    if trainer.accelerator.num_processes == 1:
        return False
    if trainer.is_deepspeed_enabled:
        # Also with gathered weights: ZeRO-3 counts each module's forwards, and the ranks' counts must agree.
        return bool(trainer.accelerator.state.deepspeed_plugin.zero_stage == 3)
    return uses_fsdp(trainer.model_wrapped)


def stop_together(trainer: Trainer, fault_id: str, complaints: Sequence[str]) -> None:
    """Raises the first complaint of any rank. A rank that raised alone would leave the others in a collective."""
    for complaint in from_all_ranks(trainer, complaints[:1])[:1]:
        if kinds_taken(trainer.model):
            raise ValueError(f"vlfix: {complaint} To go on regardless, skip {fault_id}.")
        warn(complaint)  # a model without a tower is never stopped
