import json
import re
import warnings
from pathlib import Path

import pytest

import vlfix
from matrix.kinds.setup import train

STORED = Path(__file__).with_name("format_1").joinpath("vlfix.json").read_bytes()
"""Never edit it: every release must open it."""


@pytest.fixture
def checkpoint(tmp_path):
    vlfix.apply(only=["frozen-tower", "rotary-precision"])
    train(str(tmp_path), 1).save_state()
    (tmp_path / "checkpoint-1/rng_state.pth").unlink()  # old releases cannot load it with torch 2.6
    return tmp_path / "checkpoint-1"


def warnings_of_a_resume(checkpoint):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert train(str(checkpoint.parent), 2, resume=True).state.global_step == 2
    return [str(each.message) for each in caught if each.category is vlfix.VlfixWarning]


def test_a_checkpoint_holds_the_versions_and_the_fixes_and_nothing_else(checkpoint):
    record = json.loads((checkpoint / "vlfix.json").read_text())
    versions = record.pop("versions")
    assert record == {"format": 1, "fixes": ["frozen-tower", "rotary-precision"]}
    assert {"vlfix", "transformers", "torch"} <= versions.keys()
    assert all(re.fullmatch(r"\d[\w.+]*", version) for version in versions.values())
    assert warnings_of_a_resume(checkpoint) == [] and not (checkpoint.parent / "vlfix.json").exists()


@pytest.mark.parametrize(
    "content", [STORED, b"\xef\xbb\xbf" + STORED.replace(b"\n", b"\r\n")], ids=["as saved", "edited"]
)
def test_format_1_opens_and_other_fixes_are_named_once(checkpoint, content):
    (checkpoint / "vlfix.json").write_bytes(content)
    vlfix.apply(only=["mask-length"], skip=["frozen-tower"])
    (told,) = warnings_of_a_resume(checkpoint)
    assert "On now, and off then: mask-length." in told and "On then, and off now: frozen-tower." in told


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "cannot be read"),
        (b"\xff\x00{", "cannot be read"),
        (b"[]", "names no format"),
        (b'{"format": 1, "fixes": [{}]}', "no list of fixes"),
        (b'{"format": 2}', "newer vlfix"),
    ],
)
def test_a_bad_record_never_stops_a_resume(checkpoint, content, words):
    (checkpoint / "vlfix.json").write_bytes(content)
    (told,) = warnings_of_a_resume(checkpoint)
    assert words in told and (checkpoint / "vlfix.json").read_bytes() == content


def test_a_checkpoint_from_before_vlfix_resumes(checkpoint, caplog):
    (checkpoint / "vlfix.json").unlink()
    assert warnings_of_a_resume(checkpoint) == [] and "has no vlfix.json" in caplog.text


def test_nothing_is_written_after_undo(tmp_path):
    vlfix.apply()
    vlfix.undo()
    train(str(tmp_path), 1)
    assert (tmp_path / "checkpoint-1").is_dir() and not list(tmp_path.rglob("vlfix.json"))


def test_the_final_model_has_its_record(tmp_path):
    vlfix.apply(only=["frozen-tower"])
    train(str(tmp_path), 1).save_model(str(tmp_path / "final"))
    assert json.loads((tmp_path / "final/vlfix.json").read_bytes())["fixes"] == ["frozen-tower"]
