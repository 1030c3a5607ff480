"""The probe of flash-sinks. It uses the stand-in for the kernels."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.families.parts import RELEASE
from vlfix.patches.rollouts.flash_window_probe import window_error


def cases() -> Iterator[Case]:
    if RELEASE >= (4, 50):
        yield case(window_error, "mistral", 4, name="inside-its-window")
