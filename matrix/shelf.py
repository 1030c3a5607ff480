"""Where each release leaves what it has saved, for the later ones to load. It is made anew for each library."""

from pathlib import Path

from . import environments, provenance


def shelf_of(family: str) -> Path:
    """It holds a file with each release's number, once that release has run."""
    return environments.HOME / "shelves" / provenance.fingerprint() / family
