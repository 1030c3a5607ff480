import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.specifiers import SpecifierSet

from vlfix._engine.releases import is_within

versions = st.tuples(st.integers(4, 5), st.integers(0, 12), st.integers(0, 3)).map(
    lambda parts: ".".join(map(str, parts))
)


@given(versions, versions, versions, versions, st.sampled_from(["", "+cu128", ".post1", "+g1a2b3c"]))
def test_releases_agree_with_pep_440(first, end, later, version, suffix):
    right = version in SpecifierSet(f">={first},<{end}") or version in SpecifierSet(f">={later}")
    assert (is_within(version + suffix, f">={first},<{end} or >={later}")) == right


@given(st.integers(2, 60), st.sampled_from([".dev0", "rc1", ".dev0+gabc"]))
def test_a_development_build_gets_both_neighbours_and_no_more(minor, suffix):
    found = [n for n in range(63) if is_within(f"4.{minor}.0{suffix}", f">=4.{n},<4.{n + 1}")]
    assert found == [minor - 1, minor]


def test_a_development_build_of_a_new_major_release():
    assert is_within("5.0.0.dev0", ">=4.55,<5") and is_within("5.0.0.dev0", ">=5")
    assert not is_within("5.0.0.dev0", ">=4.54,<4.57")


def test_a_malformed_range_is_an_error():
    with pytest.raises(ValueError, match="since"):
        is_within("4.50.0", "since 4.50")
