"""Calls `apply()` when transformers or TRL is first looked for, and costs next to nothing until then."""

import sys

from . import _settings

_TRIGGERS = ("transformers", "trl")


class _Sentinel:
    """Finds no module. It stays on `sys.meta_path` afterwards: an import may be walking that list."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if _settings.Startup.is_armed and name in _TRIGGERS:
            _settings.Startup.is_armed = False
            _apply()


_sentinel = _Sentinel()


def _apply() -> None:
    from ._api import apply

    apply()


def arm() -> None:
    if _settings.is_switched_off():
        return
    if any(name in sys.modules for name in _TRIGGERS):
        _apply()
        return
    _settings.Startup.is_armed = True
    if _sentinel not in sys.meta_path:
        sys.meta_path.insert(0, _sentinel)


def arm_if_asked() -> None:
    """Arms the hook if VLFIX is set. `vlfix.pth` calls this."""
    if _settings.flag("VLFIX"):
        arm()
