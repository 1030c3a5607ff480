import contextlib
import dataclasses
import functools
import importlib
import itertools
import logging
import sys
import threading

import pytest
import toy

import vlfix
from vlfix._engine import imports, registry, selection
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fault, Wrap
from vlfix._seams.models import names_used
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.specs import Method, TrainerSpec

LEAF = """
    def first(value): return value
    def second(value): return value
    TABLE = {"first": first}
    class Model:
        def forward(self, value): return value
"""


def add_one(call):
    call.set("value", call.get("value") + 1)


def fault(name, *targets, affects=">=4.50", needs=()):
    fixes = [Wrap(f"transformers.{target}", prepare=add_one, needs=needs) for target in targets]
    return record(name, *fixes, affects=affects)


def record(name, *fixes, affects=">=4.50"):
    return Fault(
        id=name, kind="wrong", trigger="", effect="", remedy="", affects={"transformers": affects}, fixes=fixes
    )


@pytest.fixture
def stack(tmp_path, monkeypatch):
    def install(*faults, version="4.53.2", **modules):
        toy.write_package(tmp_path, "transformers", version, leaf=LEAF, user="from .leaf import first", **modules)
        importlib.invalidate_caches()
        monkeypatch.setattr(registry, "faults", lambda: faults or (fault("one", "leaf:first"),))

    monkeypatch.syspath_prepend(tmp_path)
    yield install
    vlfix.undo()
    imports._armed.clear()
    for name in [name for name in sys.modules if name.partition(".")[0] == "transformers"]:
        del sys.modules[name]


def leaf():
    return importlib.import_module("transformers.leaf")


def test_before_the_import(stack):
    stack()
    assert vlfix.apply()["one"].state == "pending" and "transformers" not in sys.modules
    assert leaf().first(0) == 1 and vlfix.status()["one"].state == "applied"


def test_after_the_import_aliases_follow_and_undo_restores_them(stack):
    stack()
    user, stock = importlib.import_module("transformers.user"), leaf().first
    vlfix.apply()
    assert (user.first(0), leaf().TABLE["first"](0)) == (1, 1)
    vlfix.undo()
    assert user.first is leaf().first is leaf().TABLE["first"] is stock


def test_many_threads_bind_once_and_log_once(stack, caplog):
    stack()
    threads = [threading.Thread(target=target) for target in (vlfix.apply, leaf, vlfix.apply) * 4]
    with caplog.at_level(logging.INFO, "vlfix"):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(30)
    assert leaf().first(0) == 1
    assert caplog.messages == ["vlfix: transformers 4.53.2: patching one"]


def test_other_ranks_log_nothing(stack, caplog, monkeypatch):
    stack()
    monkeypatch.setenv("RANK", "1")
    vlfix.apply()
    assert caplog.messages == []


def test_only_skip_and_ranges(stack):
    stack(fault("one", "leaf:first"), fault("two", "leaf:second"), fault("old", "leaf:first", affects=">=4.45,<4.47"))
    leaf()
    assert [each.state for each in vlfix.apply(only=["two"])] == ["skipped", "applied", "not needed"]
    assert [each.state for each in vlfix.apply(skip=["two"])] == ["applied", "skipped", "not needed"]
    assert (leaf().first(0), leaf().second(0)) == (1, 0)


@pytest.mark.parametrize("argument", ["only", "skip"])
def test_an_unknown_id_lists_the_valid_ones(stack, argument):
    stack()
    with pytest.raises(ValueError, match=f"Unknown fault id in {argument}: on. Did you mean one"):
        vlfix.apply(**{argument: ["on"]})


@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        (fault("one", "leaf:first", "leaf:third"), "third is gone"),
        (fault("one", "leaf:first", "gone:first"), "transformers.gone is gone"),
        (fault("one", "leaf:first", needs=("mask",)), "no longer takes mask"),
    ],
)
def test_a_moved_target_leaves_none_of_its_fault_bound(stack, broken, reason):
    stack(broken, fault("two", "leaf:second"))
    with pytest.warns(vlfix.VlfixWarning, match=reason):
        vlfix.apply()
        leaf()
    assert (leaf().first(0), leaf().second(0), vlfix.status()["one"].state) == (0, 1, "failed")
    with pytest.raises(vlfix.PatchError, match=reason):
        vlfix.apply(strict=True)


def test_a_strict_failure_inside_an_import_fails_the_retry_too(stack):
    stack(fault("one", "leaf:third"))
    vlfix.apply(strict=True)
    for _ in range(2):
        with pytest.raises(vlfix.PatchError, match="third is gone"):
            leaf()


@pytest.mark.parametrize(("version", "reason"), [("nightly", "cannot be parsed"), (None, "is not installed")])
def test_a_missing_or_unreadable_version(stack, version, reason):
    if version:
        stack(version=version)
    with pytest.warns(vlfix.VlfixWarning, match=reason):
        assert "failed" in {each.state for each in vlfix.apply()}
    with pytest.raises(vlfix.PatchError, match=reason):
        vlfix.apply(strict=True)


def test_a_newer_release_is_patched_with_one_warning_and_keeps_its_rows_in_order(stack):
    reordering = dataclasses.replace(fault("two", "leaf:second"), kind="speed-up", reorders_rows=True)
    stack(fault("one", "leaf:first"), reordering, version="9.0.0.dev0+gabc")
    with pytest.warns(vlfix.VlfixWarning, match="as new as transformers 9") as caught:
        reports = [vlfix.apply(speedups=True), vlfix.apply(only=["two"])]
    assert len(caught) == 1 and (leaf().first(0), leaf().second(0)) == (1, 0)
    assert [(report.untested, report["two"].state) for report in reports] == [(("transformers",), "skipped")] * 2


def test_a_fix_that_has_picked_no_class_is_not_applied(stack):
    picks = EachClass("forward", lambda cls: cls.__name__ == "Picked", prepare=add_one)
    stack(record("one", picks), modeling_utils="class PreTrainedModel: pass")
    base = importlib.import_module("transformers.modeling_utils").PreTrainedModel
    assert vlfix.apply()["one"].state == "pending"
    picked = type("Picked", (base,), {"forward": lambda self, value: value})
    assert (picked().forward(0), vlfix.status()["one"].state) == (1, "applied")


def test_a_replaced_target_is_reported_and_bound_again(stack):
    stack(fault("one", "leaf:Model.forward"))
    vlfix.apply()
    leaf().Model.forward = lambda self, value: 10 * value
    assert vlfix.status()["one"].state == "displaced"
    assert vlfix.apply()["one"].state == "applied" and leaf().Model().forward(0) == 10


def test_undo_leaves_another_librarys_wrapper(stack):
    stack(fault("one", "leaf:Model.forward"))
    vlfix.apply()
    ours = leaf().Model.forward
    leaf().Model.forward = functools.wraps(ours)(lambda self, value: 10 * ours(self, value))
    assert leaf().Model().forward(1) == 20
    vlfix.undo()
    assert leaf().Model().forward(1) == 10


@pytest.mark.parametrize("spelling", ["0", "off", " No ", "FALSE"])
def test_vlfix_0_overrules_apply(stack, monkeypatch, spelling):
    stack()
    monkeypatch.setenv("VLFIX", spelling)
    assert vlfix.apply(only=["one"], strict=True)["one"].reason == "VLFIX=0 is set" and leaf().first(0) == 0


def test_the_variables_mirror_the_arguments(stack, monkeypatch, capsys):
    stack(fault("one", "leaf:first"), fault("two", "leaf:second"), fault("three", "gone:first"))
    monkeypatch.setenv("VLFIX_SKIP", " two , three,four ")
    monkeypatch.setenv("VLFIX_STRICT", "Yes")
    for _ in range(2):
        assert [each.state for each in vlfix.apply()] == ["pending", "skipped", "skipped"]
    assert capsys.readouterr().err.count("VLFIX_SKIP names no such fault: four. `vlfix status` lists the ids.") == 1
    vlfix.undo()
    monkeypatch.delenv("VLFIX_SKIP")
    with pytest.raises(vlfix.PatchError):
        vlfix.apply()
    monkeypatch.setenv("VLFIX_VERIFY", "on")
    vlfix.apply(skip=["three"])
    assert "verify" in [patch.fault.id for patch in selection.all_patches()]


def test_a_reloaded_module_is_reported_and_bound_again(stack):
    stack(fault("one", "leaf:Model.forward", "leaf:first"))
    vlfix.apply()
    importlib.reload(leaf())
    assert (vlfix.status()["one"].state, leaf().Model().forward(0)) == ("displaced", 0)
    assert (vlfix.apply()["one"].state, leaf().Model().forward(0), leaf().first(0)) == ("applied", 1, 1)


@pytest.mark.parametrize("ids", itertools.permutations(["a", "b", "c"]))
def test_phases_and_order_decide_what_runs_when(stack, ids):
    seen = []

    def noting(text, result=None):
        return lambda call, *earlier: [seen.append(text), result(call, *earlier) if result else None][1]

    stack(
        record(
            "a",
            Wrap("transformers.leaf:first", replace=noting("answer", lambda _: 7), prepare=noting("second"), place=2),
        ),
        record(
            "b", Wrap("transformers.leaf:first", around=noting("around", Call.run), prepare=noting("first"), place=1)
        ),
        record(
            "c",
            Wrap("transformers.leaf:first", check=noting("check"), after=noting("after", lambda _, value: value + 1)),
        ),
    )
    stock = leaf().first
    for name in ids:
        vlfix.apply(only=[name])
    assert leaf().first(0) == 8 and seen == ["check", "first", "second", "around", "answer", "after"]
    assert leaf().first.__wrapped__ is stock


@pytest.mark.parametrize(("variable", "state"), [("hidden", "applied"), ("renamed", "failed")])
def test_a_selector_that_misses_an_expected_class_has_failed(stack, variable, state):
    source = f"""
        from transformers.modeling_utils import PreTrainedModel
        class Toy(PreTrainedModel):
            def forward(self, value):
                {variable} = value
                return {variable}
    """
    picks = EachClass(
        "forward", lambda cls: "hidden" in names_used(cls, "forward"), {"toy.Toy": ">=4.50"}, prepare=add_one
    )
    stack(record("one", picks), modeling_utils="class PreTrainedModel: pass", **{"models/toy/modeling_toy": source})
    vlfix.apply()
    with pytest.warns(vlfix.VlfixWarning, match=r"Toy\.forward") if state == "failed" else contextlib.nullcontext():
        model = importlib.import_module("transformers.models.toy.modeling_toy").Toy()
    assert (vlfix.status()["one"].state, model.forward(0)) == (state, int(state == "applied"))


@pytest.mark.parametrize(("method", "result"), [("score", 1), ("gone", 0)])
def test_a_new_trainer_is_one_spec_and_fails_alone(stack, tmp_path, monkeypatch, recwarn, method, result):
    toy.write_package(tmp_path, "trl", "1.0.0")
    trainers = (
        "class First:\n def score(self, value): return value\nclass Second:\n def score(self, value): return value"
    )
    stack(*(record(name, AtTrainer("scoring", prepare=add_one)) for name in ("one", "two")), trainers=trainers)
    spec = functools.partial(TrainerSpec, module="transformers.trainers", releases=">=1", attributes={})
    both = [spec(name=name, methods=[Method("scoring", at)]) for name, at in (("First", "score"), ("Second", method))]
    monkeypatch.setattr("vlfix._seams.trainers.binding.SPECS", both)
    module = importlib.import_module("transformers.trainers")
    assert (vlfix.apply()["one"].state, module.First().score(0), module.Second().score(0)) == ("applied", 1, result)
    assert vlfix.status()["one"].trainers == ("First", "Second")[: 1 + result]
    assert selection.begin_training("First", []) == []
    assert [fault.id for fault, _ in selection.begin_training("Second", [])] == ([] if result else ["one", "two"])
    assert vlfix.status()["one"].state == ("applied" if result else "failed")
    assert len(recwarn) == 1 - result


@pytest.mark.parametrize("installed", ["0.9.0", "0.24.0"])
def test_a_stale_dist_info_folder_loses_to_the_files_that_are_there(stack, tmp_path, installed):
    stack()
    (tmp_path / "trl").mkdir()
    (tmp_path / "trl/__init__.py").write_text("pass\n")
    for version in ("0.9.0", "0.24.0"):
        (folder := tmp_path / f"trl-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: trl\nVersion: {version}\n")
        (folder / "RECORD").write_text(f"trl/__init__.py,,{5 if version == installed else 99}\n")
    assert vlfix.status().versions["trl"] == installed
