"""Ranges of releases, and which builds fall in them."""

import functools
from collections.abc import Mapping

from packaging.specifiers import SpecifierSet
from packaging.version import Version

Release = tuple[int, int, int]


def release_of(version: str) -> Release:
    major, minor, patch = (*Version(version).release, 0, 0)[:3]
    return major, minor, patch


def _sources(version: str) -> list[Release]:
    """Returns the releases whose code this build may hold.

    A development build lies between the release that its branch left and the one it is named after.
    """
    major, minor, patch = named = release_of(version)
    if not Version(version).is_prerelease:
        return [named]
    if patch:
        return [(major, minor, patch - 1), named]
    return [(major, minor - 1, earlier) for earlier in range(10)] + [named] if minor else [(major - 1, 999, 0), named]


@functools.cache
def is_within(version: str, releases: str) -> bool:
    """Says whether the version may lie in `releases`, which is written as `">=4.47,<4.49 or >=5.3"`."""
    spans = [SpecifierSet(span) for span in releases.split(" or ")]
    return any(".".join(map(str, source)) in span for source in _sources(version) for span in spans)


def is_surely_within(version: str, releases: str) -> bool:
    """Says whether all code that this version may hold lies in `releases`. A development build may straddle an edge."""
    return all(is_within(".".join(map(str, source)), releases) for source in _sources(version))


def matches(ranges: Mapping[str, str], versions: Mapping[str, str | None]) -> bool:
    return all((version := versions.get(name)) and is_within(version, text) for name, text in ranges.items())
