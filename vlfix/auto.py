"""`import vlfix.auto` applies the fixes as soon as transformers or TRL is imported, and loads nothing before."""

from ._startup import arm as _arm

_arm()
