"""Calls that lie next to a fault and are right on stock. Each keeps its bits, and no fix acts."""

import tempfile
from pathlib import Path

import pytest
import torch
import transformers
from stacks import needs

import vlfix
from vlfix._lab.families.parts import FIRST_WORD, PAD, text_settings
from vlfix._lab.models import backward, build, enable_checkpointing, logits, randomise_weights, rollout
from vlfix._lab.samples import ClipGrid, ImageGrid, padded, samples, two_prompts
from vlfix._lab.shrinking import tiny
from vlfix._lab.sounds import listener, noise_sound
from vlfix._lab.steps.plan import noise_image
from vlfix.patches.images.merger_blocks_probe import merging_error
from vlfix.patches.runs.accumulation_scale_probe import plain_trainer_error
from vlfix.patches.runs.adapter_conversion_probe import loading_error
from vlfix.patches.runs.detached_casts_probe import trainer_with_a_look_first
from vlfix.patches.runs.expert_layout_probe import saved_and_loaded
from vlfix.patches.runs.missing_pad_id_probe import text_model as qwens_text_model
from vlfix.patches.runs.saved_names_probe import loaded_from


def text_model(family, **settings):
    config = transformers.AutoConfig.for_model(family, **text_settings(**settings))
    return randomise_weights(transformers.AutoModelForCausalLM.from_config(config))


def several_returns_with_an_image_in_each_row():
    torch.manual_seed(0)
    batch = padded(samples("llava", [1, ImageGrid(), 1], [2, ImageGrid(), 3]))
    return rollout(build("llava").eval(), batch, 2, do_sample=True, num_return_sequences=2)[1]


def experts_without_their_balancing_loss():
    model = text_model("mixtral", num_local_experts=4, num_experts_per_tok=2).train()
    enable_checkpointing(model, reentrant=True)
    return backward(model, logits(model, {"input_ids": torch.arange(FIRST_WORD, FIRST_WORD + 9)[None]}))


def left_padding_before_the_scales_first_step():
    model = text_model("llama4_text", head_dim=12, no_rope_layers=[1, 0], intermediate_size_mlp=32, moe_layers=[])
    ids = torch.tensor([[PAD, PAD, *range(FIRST_WORD, FIRST_WORD + 9)]] * 2)
    return logits(model.eval(), {"input_ids": ids, "attention_mask": (ids != PAD).long()})


def an_image_in(family):
    model, processor = tiny(family)
    batch = processor(text=[processor.image_token + "Hi"], images=[[noise_image(0, (64, 64))]], return_tensors="pt")
    return model(**batch).logits


def a_sound_under_the_default_attention():
    model, processor = listener()
    sound = {"audio": [noise_sound(0)], "audio_kwargs": {"truncation": False}}
    return model(**processor(text=[processor.audio_token + "Hi"], return_tensors="pt", **sound)).logits


def an_adapter_on_gemma_4s_text_model():
    import peft

    torch.manual_seed(0)
    model = peft.get_peft_model(tiny("gemma4")[0], peft.LoraConfig(r=2, target_modules=r".*language_model.*q_proj"))
    return torch.cat([weight.flatten() for weight in model.parameters() if weight.requires_grad])


def the_bytes_of_a_saved_qwen3_vl():
    with tempfile.TemporaryDirectory() as folder:
        build("qwen3_vl").save_pretrained(folder)
        return torch.tensor(list(Path(folder, "model.safetensors").read_bytes()))


def an_adapter_of_this_release():
    import peft

    def adapted():
        return peft.get_peft_model(build("llava"), peft.LoraConfig(r=2, target_modules=["q_proj"]))

    peft.set_peft_model_state_dict(model := adapted(), peft.get_peft_model_state_dict(randomise_weights(adapted())))
    return logits(model, two_prompts("llava")[0].inputs)


def experts_in_this_releases_order():
    torch.manual_seed(0)
    return torch.cat([weight.flatten() for weight in saved_and_loaded(16, "5.2")[1].parameters()])


def a_text_models_weights_in_a_vlm():
    torch.manual_seed(0)
    loaded = loaded_from(build("llava"), lambda name: name.replace("language_model.", ""))
    return torch.cat([weight.flatten() for weight in loaded.parameters()])


def one_sample_with_its_positions_and_the_default_cache():
    row = two_prompts("llava")[0].inputs
    given = {name: row[name] for name in ("input_ids", "pixel_values")}
    output = build("llava")(**given, position_ids=torch.arange(row["input_ids"].shape[1])[None])
    assert output.past_key_values is not None
    return output.logits


def an_image_and_a_video_on_one_device():
    return logits(build("qwen3_vl"), padded(samples("qwen3_vl", [1, ImageGrid(), 2], [1, ClipGrid(), 2])))


def experts_in_fp32():
    return logits(tiny("qwen3_vl_moe")[0], {"input_ids": torch.arange(FIRST_WORD, 40)[None]})


def a_loss_that_takes_no_look_first():
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_with_a_look_first("llava", folder, looks_first=False)
        trainer.args.learning_rate = 0.1
        trainer.train()
    return torch.cat([weight.flatten() for weight in trainer.model.parameters()])


def a_plain_trainer_without_accumulation():
    torch.manual_seed(0)
    return torch.tensor(plain_trainer_error(1))


def a_step(family, trainer="GRPO", **settings):
    from vlfix._lab.steps.plan import Plan
    from vlfix._lab.steps.recorded import take_step
    from vlfix._lab.steps.rounding import flat

    return flat(take_step(Plan(family, ["s", "s"], trainer, settings=settings)).gradient.values())


def experts_with_a_weight_of_zero():
    return a_step("qwen3_vl_moe", router_aux_loss_coef=0.0)


def a_tools_image_in_a_completion_that_ends():
    from vlfix._lab.steps.tool_calls import tool_step_error

    return torch.tensor(tool_step_error("qwen2_5_vl", "s s"))


@pytest.mark.parametrize(
    ("fault", "program"),
    [
        ("several-returns", several_returns_with_an_image_in_each_row),
        ("detached-casts", a_loss_that_takes_no_look_first),
        pytest.param(
            "packed-cache", one_sample_with_its_positions_and_the_default_cache, marks=needs(transformers=">=4.54")
        ),
        pytest.param("deepstack-device", an_image_and_a_video_on_one_device, marks=needs(transformers=">=4.57")),
        pytest.param("router-precision", experts_in_fp32, marks=needs(transformers=">=4.57")),
        pytest.param("skipped-balancing", experts_with_a_weight_of_zero, marks=needs(trl=">=1.7")),
        pytest.param("edited-images", lambda: a_step("llava", "RLOO"), marks=needs(trl=">=1.21")),
        pytest.param("masked-images", a_tools_image_in_a_completion_that_ends, marks=needs(trl=">=1.21")),
        pytest.param("image-layers", lambda: an_image_in("gemma4"), marks=needs(transformers=">=5.5")),
        pytest.param("repeated-text", lambda: an_image_in("lfm2_vl"), marks=needs(transformers=">=4.57")),
        pytest.param("sound-mask", a_sound_under_the_default_attention, marks=needs(transformers=">=5.5")),
        pytest.param("wrapped-linears", an_adapter_on_gemma_4s_text_model, marks=needs(transformers=">=5.5")),
        pytest.param("misread-weights", the_bytes_of_a_saved_qwen3_vl, marks=needs(transformers=">=5.0")),
        pytest.param("accumulation-scale", a_plain_trainer_without_accumulation, marks=needs(transformers=">=5.0")),
        ("older-adapters", an_adapter_of_this_release),
        pytest.param("balancing-loss", experts_without_their_balancing_loss, marks=needs(transformers=">=5.7")),
        pytest.param("expert-layout", experts_in_this_releases_order, marks=needs(transformers=">=5.0")),
        pytest.param("missing-pad-id", lambda: qwens_text_model(pad_token_id=PAD), marks=needs(transformers=">=5.0")),
        pytest.param("saved-names", a_text_models_weights_in_a_vlm, marks=needs(transformers=">=5.0")),
        pytest.param(
            "adapter-conversion", lambda: torch.tensor(loading_error("qwen3_vl")), marks=needs(transformers=">=5.3")
        ),
        pytest.param(
            "merger-blocks", lambda: torch.tensor(merging_error("smolvlm", 1)), marks=needs(transformers=">=5.20,<5.21")
        ),
        pytest.param("left-padding", left_padding_before_the_scales_first_step, marks=needs(transformers=">=4.57")),
    ],
)
def test_it_keeps_its_bits(fault, program):
    stock = program()
    vlfix.apply(only=[fault], strict=True)
    assert program().equal(stock) and not vlfix.status()[fault].acted
