import functools

import pytest
import torch
import transformers
from stacks import has
from torch.distributed.fsdp import FullyShardedDataParallel

import vlfix
from vlfix._lab.case import relative_gap
from vlfix._lab.models import backward, build, logits, noise
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.samples import ImageGrid, padded, sample, samples
from vlfix.patches.checkpointing.checkpoint_replay_probe import wrap_decoder_layers


def batch_of(rank):
    return padded(samples("mllama", [2 + rank, ImageGrid(), 6], [1, ImageGrid(), 3 + rank]))


def is_layer(module):
    return type(module).__name__.endswith("DecoderLayer")


def sharded_gradient(version, rank):
    model = build("mllama")
    wrap_decoder_layers(model, reentrant=False)
    if version == 1:
        policy = functools.partial(torch.distributed.fsdp.wrap.lambda_auto_wrap_policy, lambda_fn=is_layer)
        model = FullyShardedDataParallel(
            model, auto_wrap_policy=policy, use_orig_params=True, device_id=torch.device("cpu")
        )
    else:
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
        for module in [*(m for m in model.modules() if hasattr(m, "checkpoint_fn")), model]:
            torch.distributed.fsdp.fully_shard(module, mesh=mesh)
    scores = logits(model, batch_of(rank), use_cache=None)[:, -3:]
    (scores.log_softmax(-1) * noise(*scores.shape, seed="mix")).sum().backward()
    if version == 2:
        return [value for weight in model.parameters() for value in weight.grad.full_tensor().flatten().tolist()]
    with FullyShardedDataParallel.summon_full_params(model, with_grads=True):
        return [value for weight in model.parameters() for value in weight.grad.flatten().tolist()]


@pytest.mark.parametrize("version", [1, 2] if has(torch=">=2.9") else [1])
def test_mllama_under_fsdp(version):
    model = build("mllama")
    right = sum(backward(model, logits(model, batch_of(rank))[:, -3:]) for rank in (0, 1)) / 2
    if not has(transformers=">=4.45,<4.46 or >=4.55,<4.56"):  # stock Mllama is right there
        with pytest.raises(RuntimeError, match=r"size of (the )?tensor|different metadata"):
            on_two_ranks(functools.partial(sharded_gradient, version))
    vlfix.apply(only=["checkpoint-replay"])
    for found in on_two_ranks(functools.partial(sharded_gradient, version)):
        assert relative_gap(torch.tensor(found), right) < 1e-5


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_prefix_passed_as_a_cache_is_used_and_learns(patched, reentrant):
    def gradient(is_wrapped):
        model, cache = build("llava"), transformers.DynamicCache()
        if is_wrapped:
            wrap_decoder_layers(model, reentrant)
        prefix = noise(2, 2, 1, 1, 3, 24, seed="prefix").requires_grad_()
        for layer, (keys, values) in enumerate(prefix * 1):
            cache.update(keys, values, layer)
        batch = sample("llava", [2, ImageGrid(), 4]).inputs
        batch["attention_mask"] = torch.ones(1, 3 + batch["input_ids"].shape[1]).long()
        weights = backward(model, logits(model, batch, past_key_values=cache, use_cache=True))
        assert cache.get_seq_length() == batch["attention_mask"].shape[1]
        return weights, prefix.grad

    for found, right in zip(gradient(True), gradient(False), strict=True):
        assert relative_gap(found, right) < 1e-5


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_cache_that_the_caller_asks_for_carries_gradients_to_its_prefix(patched, reentrant):
    def gradient(is_wrapped):
        model, ids = build("llava"), torch.arange(20, 32)[None]
        if is_wrapped:
            wrap_decoder_layers(model, reentrant)
        cache = model(input_ids=ids[:, :8], use_cache=True).past_key_values
        return backward(model, logits(model, {"input_ids": ids[:, 8:]}, past_key_values=cache, use_cache=True))

    assert relative_gap(gradient(True), gradient(False)) < 1e-5
