"""Arguments and calls that a caller chooses on purpose."""

import functools

import pytest
import torch
import transformers
from architectures import llama, tiny
from side_by_side import assert_unharmed
from stacks import needs
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.utils.checkpoint import checkpoint

import vlfix
from vlfix._lab.models import build, enable_checkpointing, in_tower, logits, noise
from vlfix._lab.samples import ImageGrid, padded, sample, samples, two_prompts

IDS = torch.arange(20, 32)[None]
COUNT = torch.arange(12)
POSITIONS = {"counting": COUNT, "offset": COUNT + 7, "strided": 3 * COUNT, "repeated": COUNT // 2}
POSITIONS |= {"jumping": COUNT + 16 * (COUNT > 3), "reversed": COUNT.flip(0)}


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("name", POSITIONS)
def test_own_positions(name, rows):
    def program():
        positions = POSITIONS[name][None] if rows == 1 else POSITIONS[name].expand(3, 1, 12)
        batch = sample("qwen2_vl", [2, ImageGrid(), 4]).inputs
        return build("qwen2_vl")(**batch, position_ids=positions, use_cache=False).logits

    assert_unharmed(program)


@needs(transformers=">=4.54")
@pytest.mark.parametrize("name", POSITIONS)
def test_own_text_row(name):
    positions = POSITIONS[name].expand(4, 1, 12)
    assert_unharmed(lambda: build("qwen2_vl")(input_ids=IDS, position_ids=positions, use_cache=False).logits)


def test_own_positions_beside_left_padding():
    def program():
        batch = padded(two_prompts("qwen2_vl"))
        positions = (batch["attention_mask"].cumsum(1) - 1).masked_fill(batch["attention_mask"] == 0, 1)
        return build("qwen2_vl")(**batch, position_ids=positions).logits

    assert_unharmed(program)


def test_own_decode_loop():
    def program():
        model, batch = build("qwen2_vl").eval(), sample("qwen2_vl", [2, ImageGrid(), 4]).inputs
        cache = model(**batch, position_ids=COUNT[None], use_cache=True).past_key_values
        step = {"attention_mask": torch.ones(1, 13).long(), "position_ids": torch.tensor([[12]])}
        return model(input_ids=IDS[:, :1], past_key_values=cache, **step).logits

    assert_unharmed(program)


def test_own_mask_over_positions_that_restart():
    def program():
        two_way = torch.zeros(1, 1, 12, 12)
        return build("qwen2_vl")(
            input_ids=IDS, attention_mask=two_way, position_ids=(COUNT % 6).expand(3, 1, 12)
        ).logits

    assert_unharmed(program)


def test_one_ranks_slice_of_the_embeddings():
    def program():
        model = build("qwen2_vl").model
        text = getattr(model, "language_model", model)
        del text.layers[:]  # the attention that gathers the slices is the caller's
        mask = torch.ones(1, 6).long()
        return text(inputs_embeds=noise(1, 6, 48, seed=0), attention_mask=mask, position_ids=COUNT.expand(3, 1, 12))[0]

    assert_unharmed(program)


@pytest.mark.parametrize("use_cache", [True, None])
def test_a_shared_prefix_under_torchs_checkpoint_wrapper(use_cache):
    def program():
        model = llama().train()
        apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__.endswith("MLP"))
        cache = model(IDS[:, :8], use_cache=use_cache).past_key_values
        logits = model(IDS[:, 8:], past_key_values=cache, use_cache=use_cache).logits
        logits.sum().backward()
        return logits, [weight.grad for weight in model.parameters()]

    assert_unharmed(program)


def test_generating_from_embeddings_by_keyword_without_a_cache():
    def program():
        model = llama().eval()
        prompt = {"inputs": IDS, "attention_mask": torch.ones_like(IDS), "max_new_tokens": 3}
        embedded = prompt | {"inputs": None, "inputs_embeds": model.get_input_embeddings()(IDS)}
        return model.generate(**prompt, use_cache=False), model.generate(**embedded)

    assert_unharmed(program)


def test_a_bad_argument_keeps_its_error():
    assert_unharmed(lambda: llama().generate(IDS, no_such_option=1), raises="ValueError")


def test_gradients_of_a_frozen_models_activations():
    def program():
        model, seen = tiny("vit").eval().requires_grad_(False), []
        model.enable_input_require_grads()
        layer = next(module for name, module in model.named_modules() if name.endswith((".layer.0", ".layers.0")))
        layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        return torch.autograd.grad(model(noise(1, 3, 64, 64, seed=0)).logits.sum(), seen)

    assert_unharmed(program)


@needs(transformers=">=4.46")
@pytest.mark.parametrize("asked_by", ["the user", "transformers"])
def test_an_adapter_that_lives_in_a_hook_on_a_frozen_tower(asked_by):
    def program():
        model = build("idefics3").requires_grad_(False)
        model._hf_peft_config_loaded = asked_by == "transformers"
        enable_checkpointing(model, reentrant=True)
        if asked_by == "the user":
            model.enable_input_require_grads()
        layer = next(module for name, module in model.named_modules() if in_tower(name) and name.endswith("0.mlp"))
        adapter = torch.nn.Linear(24, 24)
        layer.register_forward_hook(lambda _, inputs, output: output + adapter(inputs[0]))
        model(**padded(two_prompts("idefics3")), use_cache=False).logits.sum().backward()
        return adapter.weight.grad is not None and bool(adapter.weight.grad.any())

    assert assert_unharmed(program)


def test_checkpointing_a_frozen_backbone_under_a_trainable_head():
    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone, self.head = torch.nn.Linear(4, 4).requires_grad_(False), torch.nn.Linear(4, 1)

        def encode(self, values):
            return self.backbone(values.to(self.head.weight.dtype))

    def program():
        model = Classifier()
        features = checkpoint(model.encode, noise(2, 4, seed=0), use_reentrant=True)
        model.head(features).sum().backward()
        return features, model.head.weight.grad

    assert_unharmed(program)


def test_a_weight_passed_by_keyword_to_checkpointed_layers():
    def program():
        weight, hidden = noise(50, seed=0).requires_grad_(), noise(50, seed=1).requires_grad_()
        for _ in range(4):
            hidden = checkpoint(functools.partial(torch.mul, other=weight), hidden, use_reentrant=True) + weight
        hidden.sum().backward()
        return weight.grad

    assert_unharmed(program)


@needs(transformers=">=4.46,<4.55 or >=5")
def test_images_listed_flat():
    def program():
        batch = padded(samples("idefics3", [ImageGrid(), ImageGrid(), 2], [5]))
        return build("idefics3")(**batch | {"pixel_values": batch["pixel_values"].transpose(0, 1)}).logits

    assert_unharmed(program)


def test_a_merger_that_gives_one_placeholder_many_features():
    def program():
        class Expanding(transformers.PreTrainedModel):
            image_token_id = 21

            def inputs_merger(self, input_ids, inputs_embeds, image_hidden_states):
                return torch.cat([inputs_embeds[:, :1], image_hidden_states, inputs_embeds[:, 2:]], 1)

        model = Expanding(transformers.PretrainedConfig())
        return model.inputs_merger(IDS, noise(1, 12, 4, seed=0).bfloat16(), noise(1, 5, 4, seed=1))

    assert_unharmed(program)


@needs(transformers="==4.57.6")  # others crash on a spare image
@pytest.mark.parametrize("family", ["idefics3", "smolvlm"])
@pytest.mark.parametrize("first_row", [[7], [1, ImageGrid(), 2]], ids=["no real image", "after a real image"])
def test_a_dummy_image_that_keeps_the_tower_in_the_graph(family, first_row):
    def program():
        pixels = padded(samples(family, [ImageGrid()], [ImageGrid()]))["pixel_values"]
        return logits(build(family), padded(samples(family, first_row, [6])) | {"pixel_values": pixels})

    stock = program()
    vlfix.apply(skip=["patch-positions"], strict=True)  # which moves every image on this release
    assert program().equal(stock)
