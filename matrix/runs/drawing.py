"""Draws runs so that few of them cover every pair of values, and every triple among the main settings."""

import functools
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping

from .settings import VALUES, Run, is_possible

Combination = frozenset[tuple[str, str]]
_MAIN = ("family", "trainer", "ranks", "adapter")


@functools.cache
def combinations() -> tuple[Combination, ...]:
    """Returns those that must be covered, and that some run on this stack can have."""
    groups = [*itertools.combinations(VALUES, 2), *itertools.combinations(_MAIN, 3)]
    values = {name: [(name, value) for value in dict.fromkeys(own)] for name, own in VALUES.items()}
    every = (each for group in groups for each in itertools.product(*map(values.__getitem__, group)))
    return tuple(frozenset(each) for each in every if is_possible(dict(each)))


def _completed_by(chosen: Mapping[str, str], name: str, value: str) -> set[Combination]:
    main = [pair for pair in chosen.items() if pair[0] in _MAIN and name in _MAIN]
    others = [*itertools.combinations(chosen.items(), 1), *itertools.combinations(main, 2)]
    return {frozenset([*other, (name, value)]) for other in others}


def _combinations_of(run: Run) -> set[Combination]:
    pairs = list(vars(run).items())
    return set().union(*(_completed_by(dict(pairs[:place]), *pair) for place, pair in enumerate(pairs)))


def uncovered(runs: Iterable[Run]) -> set[Combination]:
    return set(combinations()).difference(*map(_combinations_of, runs))


def _filled(chosen: dict[str, str], left: set[Combination], chance: random.Random) -> Run:
    """Gives each other setting the value that covers most. Among equals, chance decides."""
    for name in [name for name in chance.sample(list(VALUES), len(VALUES)) if name not in chosen]:
        values = chance.sample(VALUES[name], len(VALUES[name]))
        possible = [value for value in values if is_possible(chosen | {name: value})]
        chosen[name] = max(possible, key=lambda value: len(left & _completed_by(chosen, name, value)))
    return Run(**chosen)


def cover(seed: int) -> Iterator[Run]:
    """Yields runs that each cover something new, until all is covered."""
    chance, left = random.Random(seed), set(combinations())
    shuffled = chance.sample(combinations(), len(combinations()))
    # The triples without the adapter are by far the most. A run for each of those covers nearly all the rest.
    for combination in sorted(shuffled, key=lambda each: dict(each).keys() != set(_MAIN[:3])):
        if combination in left:
            yield (run := _filled(dict(sorted(combination)), left, chance))
            left -= _combinations_of(run)


def draw(seed: int) -> Iterator[Run]:
    """Yields runs without end: first those that cover everything, and then others by chance alone."""
    yield from cover(seed)
    chance = random.Random(f"{seed} after the cover")
    while True:
        yield _filled({}, set(), chance)


def draw_with(pinned: Mapping[str, str], seed: int) -> Iterator[Run]:
    """Yields runs without end that all have these values."""
    chance = random.Random(seed)
    while True:
        yield _filled(dict(pinned), set(), chance)
