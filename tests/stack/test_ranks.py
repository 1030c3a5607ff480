"""accelerate starts FSDP only on an accelerator, so those models are wrapped here, as it would wrap them."""

import functools

import pytest
import torch
from stacks import has, needs
from torch.distributed.fsdp import FullyShardedDataParallel

pytest.importorskip("trl")

from ranks import IMAGE_COUNTS, assert_same_step, flat, trainer_for

import vlfix
from vlfix.probes._ranks import on_two_ranks

WRAPPINGS = ["ddp", "fsdp1", "fsdp2"] if has(torch=">=2.9") else ["ddp", "fsdp1"]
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


def step(family, images, wrapping, verifies, rank):
    trainer = trainer_for(family, images, scripted=verifies is None)
    wrap(trainer, wrapping)
    verification = vlfix.verify(trainer) if verifies else None
    model = trainer.run().model
    with FullyShardedDataParallel.summon_full_params(model):
        weights = flat(p.full_tensor() if wrapping == "fsdp2" else p for p in model.parameters()).tolist()
    return weights, verification


@pytest.mark.parametrize("images", IMAGES)
@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3"])
def test_two_ranks_take_the_step_of_one_process(patched, family, wrapping, images):
    results = on_two_ranks(functools.partial(step, family, images, wrapping, None))
    assert_same_step(family, images, [weights for weights, _ in results])


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_verify_changes_nothing_on_two_ranks(patched, wrapping):
    plain, checked = (
        on_two_ranks(functools.partial(step, "llava", IMAGES[-1], wrapping, flag)) for flag in (False, True)
    )
    assert checked[0][0] == plain[0][0]
    assert checked[0][1] == checked[1][1]
    assert {checked[0][1][name].verdict for name in ("rollout", "image", "rotary")} == {"passed"}


def planted_on_rank_1(wrapping, rank):
    trainer = trainer_for("llava", "all", scripted=False)
    if rank == 1:
        trainer.model.model.multi_modal_projector.register_forward_hook(lambda _, __, output: output * 0)
    wrap(trainer, wrapping)
    vlfix.verify(trainer)
    with pytest.raises(vlfix.VerificationError) as error:
        trainer.run()
    return str(error.value)


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_one_ranks_failure_is_raised_on_both(patched, wrapping):
    first, second = on_two_ranks(functools.partial(planted_on_rank_1, wrapping))
    assert first == second and "do not depend on the image" in first


def severed_tower(rank):
    trainer = trainer_for("llava", "all", scripted=False, gradient_checkpointing_kwargs={"use_reentrant": True})
    trainer.model.model.vision_tower.get_input_embeddings().register_forward_hook(lambda _, __, output: output.detach())
    for name, weight in trainer.model.model.vision_tower.named_parameters():
        weight.requires_grad_("layers" in name)
    trainer.model.enable_input_require_grads = lambda: None
    wrap(trainer, "fsdp2")
    verification = vlfix.verify(trainer, on_failure="warn")
    trainer.run()
    return verification["gradients"]


@needs(torch=">=2.9")
def test_verify_names_severed_layers_under_sharding():
    vlfix.apply(skip=["reentrant-gradients"])
    check = on_two_ranks(severed_tower)[0]
    assert check.verdict == "failed" and "vision_tower" in check.detail
