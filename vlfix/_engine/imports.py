"""Runs a callback once a module has been imported, and again if it is imported afresh."""

import importlib
import sys
import threading
from collections.abc import Callable
from types import ModuleType

_armed: set[str] = set()
_lock = threading.Lock()


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        callback(importlib.import_module(name))  # waits for an import that another thread has under way
        return
    with _lock:
        if name in _armed:
            return
        _armed.add(name)

    import wrapt

    def hook(module: ModuleType) -> None:
        _armed.discard(name)
        try:
            callback(module)
        except Exception:
            # wrapt has spent the hook and Python drops the module, so a retry would import it unpatched.
            sys.modules.pop(name, None)
            when_imported(name, callback)
            sys.modules[name] = module
            raise

    wrapt.register_post_import_hook(hook, name)
