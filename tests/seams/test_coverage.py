"""What vlfix says is in force for one trainer, what follows a copy, and what has acted."""

import inspect
import logging
import sys
import textwrap
import types
import warnings

import pytest
import torch
from stacks import affected, has, needs

if not has(trl=">=0.24"):
    pytest.skip("needs a GRPOTrainer with a method for each step", allow_module_level=True)

import trl
from any_trainer import trained, trainer_of
from both_sides import steps_of, verdicts
from PIL import Image

import vlfix
from matrix.forks import with_copies
from vlfix._lab.families import present
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import take_step
from vlfix._lab.verdicts import RIGHT

SCORING, ROLLOUT = "_get_per_token_logps_and_entropies", "_generate_and_score_completions"
SHIFTS = [fault for fault in ("token-type-shift", "token-type-padding") if affected(fault)]


def run(plan):
    """Returns the trainer, and vlfix's warnings."""
    trainers = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        take_step(plan, trainers.append)
    return trainers[0], [str(each.message) for each in caught if each.category is vlfix.VlfixWarning]


def with_own_scoring(base, edit=lambda types: types):
    def score(self, model, ids, mask, kept, batch_size=None, compute_entropy=False, **inputs):
        inputs = {name: value for name, value in inputs.items() if torch.is_tensor(value) and name != "images"}
        inputs |= {name: edit(value[:, -ids.shape[1] :]) for name, value in inputs.items() if name.endswith("type_ids")}
        logits = model(input_ids=ids, attention_mask=mask, use_cache=False, **inputs).logits[:, -kept - 1 : -1]
        logps = logits.log_softmax(-1).gather(2, ids[:, -kept:, None])[..., 0]
        return (logps, logps.detach(), None)[: 2 + has(trl=">=1.7")]

    return type("Own", (base,), {SCORING: score})


@needs(trl="<1.21")
def test_a_method_that_goes_round_a_fix_gets_one_warning(patched):
    trainer, told = run(Plan("gemma3", ["s", "s"], has_one_question=True, subclass=with_own_scoring))
    assert len(told) == 1 and f"Own.{SCORING}" in told[0] and "pixel-routing" in told[0] and "verify" in told[0]
    assert (vlfix.status(trainer)["pixel-routing"].state, vlfix.status()["pixel-routing"].state) == (
        "bypassed",
        "applied",
    )
    assert vlfix.status(trainer)["rotary-precision"].state == "applied"


@needs(trl=">=0.24,<1.21")  # the others pass no token types
def test_the_run_stops_where_that_fault_is_seen(patched):
    plan = Plan(
        "gemma3",
        ["s", "s"],
        has_one_question=True,
        subclass=lambda base: with_own_scoring(base, lambda t: t.roll(1, 1)),
    )
    with pytest.raises(
        ValueError, match=rf"vlfix: .*beside the image's tokens.*Own\.{SCORING}.*skip=\['token-type-shift'"
    ):
        run(plan)
    vlfix.apply(skip=["token-type-shift"])
    assert run(plan)[0].state.global_step == 1


@needs(trl=">=1.21")
def test_a_method_that_leaves_the_images_out_is_warned_of_and_then_stopped(patched):
    """It was written for the older form of batch. On this TRL, only the media route has a fix on that method."""
    plan, trainers = Plan("paligemma", ["s", "s"], subclass=with_own_scoring), []
    with (
        pytest.warns(vlfix.VlfixWarning, match=rf"dropped-inputs \(in Own\.{SCORING}\).*verify") as told,
        pytest.raises(ValueError, match=r"vlfix: .*hold image placeholders.*skip unseen-columns"),
    ):
        take_step(plan, trainers.append)
    assert sum(each.category is vlfix.VlfixWarning for each in told) == 1 and trainers[0].state.global_step == 0
    states = [report["dropped-inputs"].state for report in (vlfix.status(trainers[0]), vlfix.status())]
    assert states == ["bypassed", "applied"]
    vlfix.apply(skip=["unseen-columns"])
    assert run(plan)[0].state.global_step == 1


def test_an_unedited_copy_of_a_method_keeps_its_fixes(patched):
    trainer, told = run(Plan("mllama", ["s", "s"], subclass=lambda base: with_copies([SCORING], base)))
    assert told == [] and "bypassed" not in {entry.state for entry in vlfix.status(trainer)}


def test_an_override_that_calls_super_gets_none(patched):
    class Polite(trl.GRPOTrainer):
        def _get_per_token_logps_and_entropies(self, *args, **kwargs):
            return self._score(*args, **kwargs)

        def _score(self, *args, **kwargs):
            return super()._get_per_token_logps_and_entropies(*args, **kwargs)

    trainer, told = run(Plan("gemma3", ["s", "w"], subclass=lambda _: Polite))
    assert told == [] and "bypassed" not in {fault.state for fault in vlfix.status(trainer)}


def test_faults_of_other_trainers_and_models_are_not_needed(patched):
    report = vlfix.status(trainer_of("plain"))
    assert {report[name].state for name in ("pixel-routing", "image-numbering", "padded-images")} == {"not needed"}
    assert report["rotary-precision"].state == "applied" and report.as_dict()["faults"][0]["acted"] == 0
    with pytest.raises(TypeError, match="takes nothing, or a transformers"):
        vlfix.status(trl.GRPOTrainer)


@pytest.mark.parametrize("family", present("gemma4", "mllama", "gemma3"))
def test_the_fixes_follow_a_copy_of_the_rollout_method(family):
    plan = Plan(family, ["s", "w"], subclass=lambda base: with_copies([ROLLOUT], base))
    assert verdicts(plan, steps_of(plan))["patched"] == RIGHT


@needs(transformers=">=4.55,<5")
@pytest.mark.parametrize("can_follow", [True, False])
def test_a_copied_layer(patched, monkeypatch, can_follow):
    """The copy hands its call to a function, and takes the layer's name in transformers' file, as Unsloth's do."""
    original = type(tiny("idefics3")[0].model.vision_model.embeddings)
    file, copy = sys.modules[original.__module__], types.ModuleType("copied")
    vars(copy).update(vars(file), __name__="copied")
    exec(textwrap.dedent(inspect.getsource(original.forward)).replace("def forward", "def work"), vars(copy))
    handing_on = "work" if can_follow else "globals()['work']"
    names = "self, pixel_values, patch_attention_mask"
    forward = f"    def forward({names}): return {handing_on}({names})"
    exec(inspect.getsource(original) + forward, vars(copy))
    monkeypatch.setattr(file, original.__name__, vars(copy)[original.__name__])
    trainer, told = run(Plan("idefics3", ["s", "w"]))
    entry = vlfix.status(trainer)["patch-positions"]
    assert (entry.state, bool(entry.acted), len(told)) == (
        ("applied", True, 0) if can_follow else ("bypassed", False, 1)
    )


def test_training_ends_with_what_has_acted(patched, caplog):
    caplog.set_level(logging.INFO, "vlfix")
    take_step(Plan("mllama", ["s", "w"]))
    assert f"dropped-inputs (calls: {vlfix.status()['dropped-inputs'].acted})" in caplog.text
    assert vlfix.status()["image-numbering"].acted == 0 and "load_image" not in caplog.text
    trained(trainer_of("plain", gradient_checkpointing=False))
    assert caplog.messages[-1] == "vlfix: no fix is known to have changed this run's numbers."
    trainer = trainer_of("GRPO")
    trainer.train_dataset = [row | {"image": Image.new("RGBA", (64, 64))} for row in trainer.train_dataset]
    trained(trainer)
    assert "vlfix.load_image" in caplog.messages[-1]
    vlfix.undo()
    assert vlfix.status()["dropped-inputs"].acted == 0


def test_counting_reads_no_tensor_on_the_host(patched):
    from vlfix._engine.activity import acted

    class NoReads(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, _, args=(), kwargs=None):
            assert function is not torch.ops.aten._local_scalar_dense.default
            return function(*args, **kwargs or {})

    with NoReads():
        for flags in ([True, True], [False, False], [False, True]):
            acted("rotary-precision", torch.tensor(flags))
    assert vlfix.status()["rotary-precision"].acted == 2
