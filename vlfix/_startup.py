"""Calls `apply()` when transformers or TRL is first looked for, and costs next to nothing until then."""

import os
import sys

from . import _settings

_TRIGGERS = ("transformers", "trl")


class _Sentinel:
    """Finds no module. It stays on `sys.meta_path` afterwards: an import may be walking that list."""

    only_verifies = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if _settings.Startup.is_armed and name in _TRIGGERS:
            _settings.Startup.is_armed = False
            _apply()


_sentinel = _Sentinel()


def _is_a_launcher() -> bool:
    """`trl sft` imports TRL, and then starts the processes that train. Those say what is patched."""
    command, *arguments = getattr(sys, "argv", None) or [""]
    return os.path.basename(command) in ("trl", "accelerate") and "vllm-serve" not in arguments


def _apply() -> None:
    from ._api import apply, verify_stock
    from ._engine.messages import quietly

    with quietly(_is_a_launcher()):
        (verify_stock if _sentinel.only_verifies else apply)()


def arm(only_verifies: bool = False) -> None:
    if _settings.is_switched_off():
        return
    _sentinel.only_verifies = only_verifies
    if any(name in sys.modules for name in _TRIGGERS):
        _apply()
        return
    _settings.Startup.is_armed = True
    if _sentinel not in sys.meta_path:
        sys.meta_path.insert(0, _sentinel)


def arm_if_asked() -> None:
    """Arms the hook if VLFIX or VLFIX_VERIFY is set. `vlfix.pth` calls this."""
    if _settings.flag("VLFIX") or _settings.verification():
        arm(only_verifies=not _settings.flag("VLFIX"))
