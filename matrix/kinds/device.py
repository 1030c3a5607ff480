"""A check of `matrix/on_device/stages.py`, on the device that torch sees. The subject is `stage: check`."""

import functools
import os
from collections.abc import Sequence

import torch

from ..cells import Cell
from ..on_device.stages import Check, stages
from .probes import warm_up

__all__ = ["cells", "process_of", "warm_up"]


@functools.cache
def _checks() -> dict[str, Check]:
    return {f"{stage}: {check.name}": check for stage, checks in stages().items() for check in checks}


def process_of(subject: str) -> str | None:
    return subject if _checks()[subject].is_apart else None


def _become_the_only_rank() -> None:
    """The store is in memory, since torch's TCP store would listen on every interface."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)


def cells(subject: str, _: Sequence[str]) -> list[Cell]:
    if _checks()[subject].is_a_rank:
        _become_the_only_rank()
    return _checks()[subject].make()
