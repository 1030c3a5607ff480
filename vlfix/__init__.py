"""Fixes known faults of transformers and TRL that break GRPO training of vision-language models.

This file runs at interpreter start when VLFIX is set, so it imports nothing until a name is used.
"""

__version__ = "0.5.0"
__all__ = [
    "PatchError",
    "VerificationError",
    "VlfixWarning",
    "apply",
    "load_image",
    "preview",
    "scan",
    "status",
    "undo",
    "verify",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._api import apply, undo
    from ._coverage import status
    from ._engine.messages import PatchError, VlfixWarning
    from ._preview import preview, scan
    from ._serving import load_image
    from ._verify import VerificationError, verify

_HOME_OF = {
    "apply": "_api",
    "undo": "_api",
    "status": "_coverage",
    "preview": "_preview",
    "scan": "_preview",
    "load_image": "_serving",
    "verify": "_verify",
    "VerificationError": "_verify",
    "PatchError": "_engine.messages",
    "VlfixWarning": "_engine.messages",
}


def __getattr__(name: str) -> object:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'vlfix' has no attribute {name!r}")
    return getattr(__import__(f"vlfix.{_HOME_OF[name]}", fromlist=[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
