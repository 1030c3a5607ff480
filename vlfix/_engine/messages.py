"""How vlfix speaks: its log, its warning and its error."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator

logger = logging.getLogger("vlfix")
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


class VlfixWarning(UserWarning):
    """A fix is not in force, or a setting was not understood."""


class PatchError(Exception):
    """A fix could not be bound under `strict=True`.

    Not a RuntimeError: transformers' lazy imports report one of those as a missing model.
    """


def is_first_rank() -> bool:
    distributed = sys.modules.get("torch.distributed")
    with contextlib.suppress(AttributeError):  # torch may be half imported, or built without it
        if distributed and distributed.is_initialized():
            return bool(distributed.get_rank() == 0)
    names = ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
    return next((os.environ[name] for name in names if name in os.environ), "0") in ("0", "-1", "")


def announce(text: str) -> None:
    """Logs on rank 0. A script that never set up logging still gets the line, on stderr."""
    if not is_first_rank():
        return
    if logger.hasHandlers():
        logger.info("vlfix: %s", text)
    elif logger.isEnabledFor(logging.INFO):
        print(f"vlfix: {text}", file=sys.stderr)


@contextlib.contextmanager
def quietly(is_quiet: bool) -> Iterator[None]:
    level = logger.level
    logger.setLevel(max(level, logging.WARNING) if is_quiet else level)
    try:
        yield
    finally:
        logger.setLevel(level)


def warn(text: str) -> None:
    try:
        warnings.warn(f"vlfix: {text}", VlfixWarning, stacklevel=3)
    except VlfixWarning:  # under `-W error`, raising here would abort someone else's import
        logger.warning("vlfix: %s", text)
