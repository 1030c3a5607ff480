"""Shares what only some ranks' rows show, and stops a run on all ranks at once."""

from collections.abc import Sequence
from typing import TypeVar

from vlfix._seams.models import uses_fsdp
from vlfix._seams.upstream import Trainer

_Item = TypeVar("_Item")


def from_all_ranks(trainer: Trainer, items: Sequence[_Item]) -> list[_Item]:
    """Joins each rank's items. Every rank must call it at the same point."""
    if trainer.accelerator.num_processes == 1:
        return list(items)
    from accelerate.utils import gather_object

    return list(gather_object(list(items)))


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
    if found := from_all_ranks(trainer, complaints[:1]):
        raise ValueError(f"vlfix: {found[0]} To go on regardless, skip {fault_id}.")
