"""Seeded samples of generated cases: `make test` runs the sample, and `make test-all` the rest."""

import random

import pytest


def sampled(cases, count, always=(), seed=0):
    """Each case is a tuple of a test's arguments."""
    cases = list(dict.fromkeys([*always, *cases]))
    chosen = {*always, *random.Random(seed).sample(cases, min(count, len(cases)))}
    return [pytest.param(*case, marks=() if case in chosen else pytest.mark.slow) for case in cases]
