"""Applies vlfix when it is installed, and works without it."""

import importlib.util

IS_PATCHED = importlib.util.find_spec("vlfix") is not None
if IS_PATCHED:
    import vlfix

    vlfix.apply()
