"""Marks for tests that need something of the installed stack."""

import pytest

import vlfix
from vlfix._fault import matches

VERSIONS = vlfix.status().versions


def has(**ranges):
    return matches(ranges, VERSIONS)


def needs(**ranges):
    return pytest.mark.skipif(not has(**ranges), reason=f"needs {ranges}")


def affected(fault_id):
    return vlfix.status()[fault_id].state != "not needed"
