"""accelerate starts FSDP only on an accelerator, so those models are wrapped here, as it would wrap them."""

import functools

import pytest
import torch
from stacks import has, needs, slow_before_5
from torch.distributed.fsdp import FullyShardedDataParallel

pytest.importorskip("trl")

import ranks
from ranks import IMAGE_COUNTS, assert_same_step, flat, trainer_for

import vlfix
from matrix.benchmarks.recipes import Recipe, Run, two_layers
from vlfix._engine import disabled
from vlfix._lab.case import relative_gap
from vlfix._lab.models import build
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.steps import mixed_ranks

WRAPPINGS = ["ddp", "fsdp1", "fsdp2"] if has(torch=">=2.9") else ["ddp", "fsdp1"]
WITH_FSDP1_SLOW = [pytest.param(each, marks=pytest.mark.slow) if each == "fsdp1" else each for each in WRAPPINGS]
IMAGES = list(IMAGE_COUNTS) if has(trl=">=0.24") else ["all"]


def wrap(trainer, wrapping):
    model = trainer.model
    layers = [layer for stack in model.modules() if isinstance(stack, torch.nn.ModuleList) for layer in stack]
    if wrapping == "fsdp2":
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
        for module in [*layers, model]:
            torch.distributed.fsdp.fully_shard(module, mesh=mesh)
        torch.distributed.fsdp.register_fsdp_forward_method(model, "generate")
    elif wrapping == "fsdp1":
        policy = functools.partial(torch.distributed.fsdp.wrap.lambda_auto_wrap_policy, lambda_fn=layers.__contains__)
        options = {"auto_wrap_policy": policy, "use_orig_params": True, "device_id": torch.device("cpu")}
        trainer.model = trainer.model_wrapped = FullyShardedDataParallel(model, **options)
        generate = model.generate

        def with_root_weights(*args, **kwargs):
            with FullyShardedDataParallel.summon_full_params(trainer.model, recurse=False):
                return generate(*args, **kwargs)

        model.generate = with_root_weights
    if wrapping != "ddp":
        trainer.accelerator.prepare_model = lambda model, **_: model


def step(make_trainer, wrapping, verifies, rank):
    trainer = make_trainer()
    wrap(trainer, wrapping)
    verification = vlfix.verify(trainer) if verifies else None
    trainer.train()
    model = trainer.model
    with FullyShardedDataParallel.summon_full_params(model):
        weights = flat(p.full_tensor() if wrapping == "fsdp2" else p for p in model.parameters()).tolist()
    return weights, verification


@needs(trl="<0.24")  # from there, the generated runs have these
@pytest.mark.parametrize("images", IMAGES)
@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.parametrize("family", ["qwen2_5_vl", pytest.param("idefics3", marks=pytest.mark.slow)])
def test_two_ranks_take_the_step_of_one_process(patched, family, wrapping, images):
    results = on_two_ranks(functools.partial(step, functools.partial(trainer_for, family, images), wrapping, False))
    assert_same_step(family, images, [weights for weights, _ in results])


@pytest.mark.parametrize(("wrapping", "reentrant"), [*((each, False) for each in WRAPPINGS), (WRAPPINGS[-1], True)])
@slow_before_5
def test_verify_changes_nothing_on_two_ranks(patched, wrapping, reentrant):
    make_trainer = functools.partial(ranks.two_llava_steps, IMAGES[-1], reentrant)
    runs = [on_two_ranks(functools.partial(step, make_trainer, wrapping, verifies)) for verifies in (False, True)]
    ranks.assert_verify_changed_nothing(*runs)


def whole_weights(trainer):
    model = trainer.model
    with FullyShardedDataParallel.summon_full_params(model):
        whole = lambda weight: weight.full_tensor() if hasattr(weight, "full_tensor") else weight  # noqa: E731
        return {
            name.replace("_fsdp_wrapped_module.", ""): whole(w).detach().clone() for name, w in model.named_parameters()
        }


@needs(trl=">=0.24")
@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_ranks_with_speed_ups(wrapping):
    vlfix.apply(strict=True, speedups=True)

    def once_it_has_shared(trainer):
        assert disabled.reasons == {} and min(rows) == 1  # the real tokens are one row
        return whole_weights(trainer)

    def prepare(trainer):
        mlp = trainer.model.model.language_model.layers[0].mlp
        mlp.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
        wrap(trainer, wrapping)

    rows = []
    assert mixed_ranks.step_error("qwen2_5_vl", prepare, once_it_has_shared) < 1e-5


def planted(wrapping, fault, rank):
    trainer = trainer_for("llava", "all", is_steered=False)
    if rank == 1 or fault == "detached":  # ranks with different graphs would fall out of step by themselves
        ranks.plant(trainer, fault)
    wrap(trainer, wrapping)
    return ranks.verification_error(trainer)


@pytest.mark.parametrize("fault", ranks.PLANTED)
@pytest.mark.parametrize("wrapping", WITH_FSDP1_SLOW)
@slow_before_5
def test_a_failure_is_raised_on_both_ranks(patched, wrapping, fault):
    first, second = on_two_ranks(functools.partial(planted, wrapping, fault))
    words = "Gradients are wrong" if (wrapping, fault) == ("ddp", "replay") else ranks.PLANTED[fault][2]
    assert first == second and words in first


def severed_tower(rank):
    trainer = trainer_for("llava", "all", is_steered=False, gradient_checkpointing_kwargs={"use_reentrant": True})
    trainer.model.model.vision_tower.get_input_embeddings().register_forward_hook(lambda _, __, output: output.detach())
    for name, weight in trainer.model.model.vision_tower.named_parameters():
        weight.requires_grad_("layers" in name)
    trainer.model.enable_input_require_grads = lambda: None
    wrap(trainer, "fsdp2")
    verification = vlfix.verify(trainer, on_failure="warn")
    trainer.train()
    return verification["gradients"]


@needs(torch=">=2.9")
def test_verify_names_severed_layers_under_sharding():
    vlfix.apply(skip=["reentrant-gradients"])
    check = on_two_ranks(severed_tower)[0]
    assert check.verdict == "failed" and "vision_tower" in check.detail


def text_under_ddp(finds_unused, is_frozen, rank):
    model = build("qwen2_5_vl")
    for name, weight in model.named_parameters():
        weight.requires_grad_(not (is_frozen and "visual" in name))
    wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=finds_unused)
    wrapped(input_ids=torch.arange(20, 25 + rank)[None], use_cache=False).logits.sum().backward()
    return [weight.grad is None for weight in model.parameters()], vlfix.status()["unused-tower"].acted


@pytest.mark.parametrize(("finds_unused", "is_frozen"), [(True, False), (False, True)])
def test_a_tower_that_ddp_does_not_wait_for_gets_no_gradient(patched, finds_unused, is_frozen):
    for without_gradient, acted in on_two_ranks(functools.partial(text_under_ddp, finds_unused, is_frozen)):
        assert any(without_gradient) and not acted


def weights_after_accumulating(wrapping, speedups, rank):
    """The first rank's rows are all tied, and the ranks' completions end at different times."""
    vlfix.apply(strict=True, speedups=speedups)
    recipe = Recipe(((64, 64), (128, 96), (96, 80), (64, 72)), (48, 0.4, 96), (4, 2, 4), (0, 1), "dr_grpo")
    settings = {"learning_rate": 1.0, "gradient_checkpointing_kwargs": {"use_reentrant": False}}
    run = Run(recipe, *two_layers("qwen2_5_vl"), 8, **settings)
    run.trainer.args.max_steps, run.lengths = 1, run.lengths[8 * rank :]
    run.trainer.remove_callback(run)
    before = whole_weights(run.trainer)
    wrap(run.trainer, wrapping)
    run.trainer.train()
    return torch.cat([(w - before[name]).flatten() for name, w in whole_weights(run.trainer).items()]).numpy()


@needs(trl=">=0.24")
@slow_before_5
@pytest.mark.parametrize("wrapping", WITH_FSDP1_SLOW)
def test_ranks_that_leave_out_different_work(wrapping):
    right, found = (on_two_ranks(functools.partial(weights_after_accumulating, wrapping, on)) for on in (False, True))
    assert all(relative_gap(torch.tensor(own), torch.tensor(right[0])) < 1e-4 for own in found)
