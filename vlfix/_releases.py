"""Ranges of releases, and which builds fall in them."""

import re
from dataclasses import dataclass

from packaging.version import Version

Release = tuple[int, int, int]
_SPAN = re.compile(r">=([\d.]+)(?:,<([\d.]+))?")


def release_of(version: str) -> Release:
    major, minor, patch = (*Version(version).release, 0, 0)[:3]
    return major, minor, patch


def _sources(version: str) -> tuple[Release, Release]:
    """The oldest and newest release whose code this build may hold.

    A development build lies between the release that its branch left and the one it is named after.
    """
    major, minor, patch = named = release_of(version)
    if not Version(version).is_prerelease:
        return named, named
    if patch:
        return (major, minor, patch - 1), named
    if minor:
        return (major, minor - 1, 0), named
    return (major - 1, 10**6, 0), named


@dataclass(frozen=True)
class Releases:
    """Half-open spans, written as `">=4.47,<4.49 or >=5.3"`."""

    text: str

    @property
    def spans(self) -> list[tuple[Release, Release | None]]:
        spans = []
        for part in self.text.split(" or "):
            if not (match := _SPAN.fullmatch(part)):
                raise ValueError(f"{part!r} is not a span of releases; write '>=A' or '>=A,<B'")
            spans.append((release_of(match[1]), release_of(match[2]) if match[2] else None))
        return spans

    def __contains__(self, version: str) -> bool:
        oldest, newest = _sources(version)
        return any(first <= newest and (end is None or oldest < end) for first, end in self.spans)
