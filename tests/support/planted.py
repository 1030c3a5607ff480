"""Faults that no patch knows. Each is planted in a trainer, and none crashes its step."""

import traceback

import torch
import transformers
from any_trainer import packed, trainer_of

FAULTS = {}
OFFLINE, ONLINE = ("plain", "SFT"), ("GRPO", "fork")
EVERY_KIND = OFFLINE + ONLINE


def fault(check, kinds=EVERY_KIND, **settings):
    """`check` is one that must fail. For an online trainer, `alone` and `image` may be found as `rollout`."""

    def register(plant):
        FAULTS[plant.__name__] = plant, check, kinds, settings
        return plant

    return register


def planted(name, kind):
    plant, _, _, settings = FAULTS[name]
    trainer = trainer_of(kind, **settings)
    plant(trainer)
    return trainer


def _part(trainer, ending):
    return next(module for name, module in trainer.model.named_modules() if name.endswith(ending))


def _on_output(trainer, ending, edit):
    _part(trainer, ending).register_forward_hook(lambda _, __, output: edit(output))


def _in_the_loss(trainer, edit):
    """Edits the model's arguments on their way from the loss. The checks' own calls come from elsewhere."""
    cls = type(trainer.model)

    def call(self, *args, **inputs):
        is_a_check = any(frame.f_code.co_name == "score" for frame, _ in traceback.walk_stack(None))
        if torch.is_grad_enabled() and not is_a_check:
            inputs = {name: value for name, value in (inputs | edit(inputs)).items() if value is not None}
        return cls.__call__(self, *args, **inputs)

    trainer.model.__class__ = type(cls.__name__, (cls,), {"__call__": call, "__module__": cls.__module__})


def _in_the_collator(trainer, edit):
    stock = trainer.data_collator

    def collate(examples):
        batch = dict(stock(examples))
        return {name: value for name, value in (batch | edit(batch)).items() if value is not None}

    trainer.data_collator = collate


def _is_sampling():
    return any(frame.f_code.co_name == "generate" for frame, _ in traceback.walk_stack(None))


@fault("image")
def pixels_dropped_in_the_loss(trainer):
    _in_the_loss(trainer, lambda _: {"pixel_values": None})


@fault("image", OFFLINE)
def pixels_dropped_by_the_collator(trainer):
    _in_the_collator(trainer, lambda _: {"pixel_values": None})


@fault("image", ("plain",))
def a_collator_that_reads_only_the_text(trainer):
    stock = trainer.data_collator

    def text_of(example):
        return {"messages": [turn | {"content": turn["content"][-1:]} for turn in example["messages"]], "images": []}

    trainer.data_collator = lambda examples: stock(list(map(text_of, examples)))


@fault("image")
def pixels_zeroed(trainer):
    _in_the_loss(trainer, lambda inputs: {"pixel_values": inputs["pixel_values"] * 0})


@fault("image")
def one_rows_pixels_zeroed(trainer):
    def edit(inputs):
        return {"pixel_values": inputs["pixel_values"].index_fill(0, torch.tensor([1]), 0)}

    _in_the_loss(trainer, edit)


@fault("image")
def features_multiplied_by_zero(trainer):
    _on_output(trainer, "multi_modal_projector", lambda output: output * 0)


@fault("image")
def a_tower_that_ignores_its_pixels(trainer):
    _part(trainer, "patch_embedding").register_forward_pre_hook(lambda _, inputs: torch.ones_like(inputs[0]))


@fault("image")
def a_mask_that_hides_the_image(trainer):
    marker = trainer.model.config.image_token_index
    _in_the_loss(trainer, lambda inputs: {"attention_mask": inputs["attention_mask"] * (inputs["input_ids"] != marker)})


@fault("image")
def images_swapped_in_the_loss(trainer):
    _in_the_loss(trainer, lambda inputs: {"pixel_values": inputs["pixel_values"].roll(1, 0)})


@fault("image", OFFLINE)
def images_swapped_by_the_collator(trainer):
    _in_the_collator(trainer, lambda batch: {"pixel_values": batch["pixel_values"].flip(0)})


@fault("image", OFFLINE)
def the_first_image_for_every_row(trainer):
    _in_the_collator(trainer, lambda batch: {"pixel_values": batch["pixel_values"][[0] * len(batch["input_ids"])]})


@fault("image", ONLINE)
def images_swapped_in_the_rollout_and_the_loss(trainer):
    images = trainer.processing_class.image_processor
    stock = images.preprocess

    def preprocess(*args, **kwargs):
        output = stock(*args, **kwargs)
        pixels = output["pixel_values"]
        output["pixel_values"] = pixels.flip(0) if torch.is_tensor(pixels) else pixels[::-1]
        return output

    images.preprocess = preprocess


@fault("alone")
def features_swapped_in_the_model(trainer):
    _on_output(trainer, "multi_modal_projector", lambda output: output.roll(1, 0))


@fault("alone")
def the_first_rows_features_for_all(trainer):
    _on_output(trainer, "multi_modal_projector", lambda output: output[:1].expand_as(output))


@fault("alone")
def rows_that_leak(trainer):
    _on_output(trainer, "language_model.layers.0.mlp", lambda output: output + 0.2 * output.mean(0))


@fault("alone")
def a_shifted_mask(trainer):
    _in_the_loss(trainer, lambda inputs: {"attention_mask": torch.nn.functional.pad(inputs["attention_mask"], (1, -1))})


@fault("alone", ("plain", *ONLINE), side="left")
def left_pads_that_are_attended(trainer):
    _in_the_loss(trainer, lambda inputs: {"attention_mask": torch.ones_like(inputs["attention_mask"])})


@fault("alone", ("plain", *ONLINE), side="left")
def a_decoder_that_drops_its_mask(trainer):
    def edit(_, args, inputs):
        return args, inputs | {"attention_mask": None}

    _part(trainer, "language_model").register_forward_pre_hook(edit, with_kwargs=True)


@fault("alone", ("plain",))
def packed_samples_that_leak(trainer):
    def collate(examples):
        batch = packed(trainer.processing_class, examples)
        return batch | {"attention_mask": torch.ones_like(batch["input_ids"])}

    trainer.data_collator = collate


@fault("alone", ("plain", *ONLINE))
def a_pass_that_differs_when_it_takes_gradients(trainer):
    _on_output(trainer, "language_model.norm", lambda output: output * (1 + torch.is_grad_enabled()))


@fault("gradients")
def a_detached_tower(trainer):
    _part(trainer, "multi_modal_projector").register_forward_pre_hook(lambda _, inputs: inputs[0].detach())


@fault("gradients")
def a_detached_projector(trainer):
    _on_output(trainer, "multi_modal_projector", torch.Tensor.detach)


@fault("gradients", is_lora=True)
def a_detached_adapter(trainer):
    _on_output(trainer, "language_model.layers.1.self_attn.q_proj.lora_B.default", torch.Tensor.detach)


@fault("gradients")
def a_tower_under_no_grad(trainer):
    tower = _part(trainer, "vision_tower")
    tower.forward = torch.no_grad()(tower.forward)


@fault("gradients", ("plain",))
def embeddings_made_without_gradients(trainer):
    model = trainer.model

    def edit(inputs):
        with torch.no_grad():
            features = model.model.multi_modal_projector(model.model.vision_tower(inputs["pixel_values"])[0])
        embeddings, marked = (
            model.get_input_embeddings()(inputs["input_ids"]),
            inputs["input_ids"] == model.config.image_token_index,
        )
        merged = embeddings.masked_scatter(marked[..., None], features)
        return {"inputs_embeds": merged, "input_ids": None, "pixel_values": None}

    _in_the_loss(trainer, edit)


@fault("gradients")
def a_replay_that_differs(trainer):
    _on_output(
        trainer,
        "language_model.layers.0.input_layernorm",
        lambda output: output * (1 + (torch._C._current_graph_task_id() >= 0)),
    )


@fault("gradients", gradient_checkpointing_kwargs={"use_reentrant": False, "preserve_rng_state": False})
def a_replay_with_other_dropout(trainer):
    _part(trainer, "language_model.layers.0.self_attn").attention_dropout = 0.3


@fault("gradients")
def gradients_that_are_not_finite(trainer):
    _on_output(trainer, "multi_modal_projector", lambda output: output + (output - output.detach()).abs().sqrt())


@fault("rollout", ONLINE)
def a_decode_step_that_differs(trainer):
    _on_output(trainer, "language_model.layers.0.mlp", lambda output: output * (2 if output.shape[1] == 1 else 1))


@fault("rollout", ONLINE)
def a_rollout_that_is_blind(trainer):
    _on_output(trainer, "multi_modal_projector", lambda output: output * (not _is_sampling()))


@fault("rollout", ONLINE)
def other_positions_in_the_loss(trainer):
    _in_the_loss(trainer, lambda inputs: {"position_ids": 2 * inputs["attention_mask"].cumsum(1)})


@fault("rollout", ONLINE)
def other_pixels_in_the_loss(trainer):
    _in_the_loss(trainer, lambda inputs: {"pixel_values": inputs["pixel_values"].flip(1)})


@fault("rollout", ONLINE)
def another_prompt_in_the_loss(trainer):
    def edit(inputs):
        ids = inputs["input_ids"].clone()
        ids[:, -7] += 1
        return {"input_ids": ids}

    _in_the_loss(trainer, edit)


def _with_kernel(trainer, edit):
    stock = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS["sdpa"]
    config = trainer.model.config.get_text_config()
    config._attn_implementation = "sdpa"

    def kernel(module, *args, **kwargs):
        return (
            stock(module, *args, **kwargs | edit(kwargs)) if module.config is config else stock(module, *args, **kwargs)
        )

    transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS["sdpa"] = kernel


@fault("attention")
def a_kernel_with_another_scale(trainer):
    _with_kernel(trainer, lambda kwargs: {"scaling": 3 * kwargs["scaling"]})


@fault("attention", OFFLINE, per_device_train_batch_size=1)
def a_kernel_that_is_not_causal(trainer):
    _with_kernel(trainer, lambda _: {"is_causal": False})


def restore_the_kernels():
    transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS._local_mapping.pop("sdpa", None)
