"""Marks for tests that need something of the installed stack."""

import pytest

import vlfix
from vlfix._engine.releases import matches

VERSIONS = vlfix.status().versions


def has(**ranges):
    return matches(ranges, VERSIONS)


MEDIA = "images" if has(trl=">=1.21") else "pixel_values"
"""The key under which a rollout's batch has its media, or their tickets."""
WITH_ONLINE_DPO = ">=0.23,<1.21"


needs = pytest.mark.needs


def affected(fault_id):
    return vlfix.status()[fault_id].state != "not needed"


def slow_before_5(test):
    """`make test` then runs it on the newest stack alone."""
    return test if has(transformers=">=5") else pytest.mark.slow(test)
