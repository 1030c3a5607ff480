"""`python -m matrix.on_device.worker STAGE CHECK ...` makes those checks, and prints a line for each as it ends."""

import json
import os
import sys

from vlfix._lab import doctor
from vlfix._lab.verdicts import CRASH

from .stages import stages


def _become_the_only_rank() -> None:
    """The store is in memory, since torch's TCP store would listen on every interface."""
    import torch

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)


def main(stage: str, *names: str) -> None:
    checks = {check.name: check for check in stages()[stage]}
    results = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what the libraries print goes to the log
    with doctor.test_bench():
        for check in map(checks.__getitem__, names):
            print(f"== {check.name}", file=sys.stderr, flush=True)
            try:
                if check.is_a_rank:
                    _become_the_only_rank()
                entry = check.make()
            except Exception as error:
                sys.excepthook(type(error), error, error.__traceback__)
                entry = {"verdict": CRASH, "detail": f"{type(error).__name__}: {error}"[:200]}
            print(json.dumps(entry), file=results)


if __name__ == "__main__":
    main(*sys.argv[1:])
