"""What the installed TRL can do."""

import contextlib
from collections.abc import Iterator

from vlfix._engine.releases import matches
from vlfix._engine.stack import detect
from vlfix._lab.case import Unavailable


def has_trl(releases: str) -> bool:
    return matches({"trl": releases}, detect())


TAKES_IMAGE_LISTS = has_trl(">=0.24")


@contextlib.contextmanager
def needing_a_kernel() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if "active drivers" in str(error) or type(error).__name__ == "InterpreterError":
            raise Unavailable("this TRL scores with a Triton kernel, which needs a GPU or numpy<2.4") from error
        raise
