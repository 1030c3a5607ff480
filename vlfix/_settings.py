"""The VLFIX variables. This runs at interpreter start, so it imports nothing that is not loaded already."""

import os
import sys

_SPELLINGS = {
    **dict.fromkeys(("1", "true", "yes", "on", "y", "t"), True),
    **dict.fromkeys(("0", "false", "no", "off", "n", "f"), False),
}
_VARIABLES = ("VLFIX", "VLFIX_SKIP", "VLFIX_STRICT", "VLFIX_VERIFY", "VLFIX_SPEEDUPS", "VLFIX_ENVS")
_told: set[str] = set()


class Startup:
    is_armed = False
    """Whether the next search for transformers or TRL calls `apply()`."""


def complain_once(text: str) -> None:
    """Prints a warning once. Under `-W error`, `warnings.warn` would stop the interpreter from starting."""
    if text not in _told and sys.stderr is not None:
        _told.add(text)
        print(f"vlfix: warning: {text}", file=sys.stderr)


def flag(name: str, choices: str = "1 or 0") -> "bool | None":
    """Reads a variable as true or false. Returns None when it is unset, empty, or not understood."""
    text = os.environ.get(name, "").strip()
    if text and text.lower() not in _SPELLINGS:
        complain_once(f"{name}={text!r} is not understood, and is ignored. Use {choices}.")
    return _SPELLINGS.get(text.lower())


def is_switched_off() -> bool:
    return flag("VLFIX") is False


def verification() -> "bool | str":
    if os.environ.get("VLFIX_VERIFY", "").strip().lower() == "warn":
        return "warn"
    return bool(flag("VLFIX_VERIFY", "1, 0 or warn"))


def as_an_id(typed: object) -> str:
    """Returns an id as vlfix spells it. People copy module names and quotes, and type capitals."""
    return str(typed).strip(" '\"`[]").lower().replace("_", "-")


def nearest(typed: str, valid: "list[str] | tuple[str, ...]") -> str:
    """Returns a question that names the nearest right word, or nothing if none is near."""
    import difflib

    close = difflib.get_close_matches(typed, valid, n=1) or [word for word in valid if typed and typed in word][:1]
    return f" Did you mean {close[0]}?" if close else ""


def skipped_ids(valid: list[str]) -> list[str]:
    named = list(
        filter(None, map(as_an_id, os.environ.get("VLFIX_SKIP", "").replace(",", " ").replace(";", " ").split()))
    )
    for name in [name for name in named if name not in valid]:
        complain_once(
            f"VLFIX_SKIP names no such fault: {name}.{nearest(name, valid) or ' `vlfix status` lists the ids.'}"
        )
    return [name for name in named if name in valid]


def complain_of_unknown_variables() -> None:
    for name in sorted(os.environ):
        if name.upper().startswith("VLFIX") and name not in _VARIABLES:
            complain_once(f"{name} is no variable of vlfix's, and is ignored.{nearest(name.upper(), _VARIABLES)}")
