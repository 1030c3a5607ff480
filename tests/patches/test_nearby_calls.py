"""For each fix of a single family, a call beside the faulty one, which must keep its bits."""

import functools
from unittest import mock

import pytest
import torch
import transformers
from side_by_side import assert_unharmed
from stacks import needs
from torch.utils.checkpoint import checkpoint

from vlfix._lab.families import present
from vlfix._lab.families.parts import text_settings
from vlfix._lab.models import build, randomise_weights
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.alone import Reference
from vlfix._lab.steps.answers import conversation
from vlfix._lab.steps.plan import Plan


def one_sample(family, row):
    return Reference(Plan(family, [row])).logps(0, 0)


@needs(transformers=">=4.57")
@pytest.mark.parametrize("family", present("hunyuan_vl", "minimax_m3_vl", "lfm2_vl", "mistral_large4", "paligemma"))
def test_one_sample_with_one_image(family):
    assert_unharmed(one_sample, family, "w")


def cross_attention_mask():
    from transformers.models.mllama.modeling_mllama import _prepare_cross_attention_mask

    reads = torch.tensor([[0, 0], [1, 0], [0, 1]])[None, :, :, None].repeat(2, 1, 1, 2)
    return _prepare_cross_attention_mask(reads, 3, torch.float32)


def test_rows_with_as_many_images():
    assert_unharmed(cross_attention_mask)


def padded_on_the_right():
    config = transformers.Lfm2Config(**text_settings(layer_types=["conv", "full_attention"]))
    ids = torch.tensor([[20, 21, 22, 0, 0]])
    return randomise_weights(transformers.Lfm2ForCausalLM(config))(ids, attention_mask=(ids != 0).long()).logits


@needs(transformers=">=4.54")
def test_padding_on_the_right():
    assert_unharmed(padded_on_the_right)


def cached_gemma3n():
    sizes = {"head_dim": 8, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 112, "laurel_rank": 4}
    layers = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.0] * 4}
    config = transformers.Gemma3nTextConfig(
        **text_settings(**sizes, **layers, layer_types=["sliding_attention", "full_attention"] * 2)
    )
    return (
        randomise_weights(transformers.Gemma3nForCausalLM(config))
        .eval()(torch.arange(20, 27)[None], use_cache=True)
        .logits
    )


@needs(transformers=">=4.53")
def test_shared_keys_with_a_cache():
    assert_unharmed(cached_gemma3n)


def layer_with_settings():
    layer, value = torch.nn.Linear(3, 3), torch.ones(3, requires_grad=True)

    def run(hidden, settings):
        return layer(hidden) * settings["scale"] + settings["shift"]

    checkpoint(
        functools.partial(run, settings={"scale": 2, "shift": torch.ones(3)}), value, use_reentrant=True
    ).sum().backward()
    return value.grad, layer.weight.grad


def test_a_dict_that_a_layer_only_reads():
    assert_unharmed(layer_with_settings)


def is_tied(outer, **options):
    saved = build("llava").config.to_dict()
    saved["text_config"]["tie_word_embeddings"] = True
    saved.pop("tie_word_embeddings", None)
    return transformers.LlavaConfig.from_dict(saved | outer, **options).tie_word_embeddings


def test_a_head_that_is_untied_on_purpose():
    assert_unharmed(is_tied, {"tie_word_embeddings": False})
    assert_unharmed(functools.partial(is_tied, {}, tie_word_embeddings=False))


def step_with_experts():
    from vlfix._lab.steps.recorded import take_step

    seen = take_step(Plan("qwen3_5_moe", ["s", "s"], settings={"router_aux_loss_coef": 0.5}))
    return seen.gradient


@needs(trl=">=1.7", transformers=">=5.4")
def test_a_model_with_a_balancing_loss_keeps_it():
    assert_unharmed(step_with_experts)


def rloo_without_accumulation():
    from vlfix._lab.steps.recorded import take_step

    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1, "gradient_checkpointing": False}
    return take_step(Plan("llava", ["s", "s"], "RLOO", has_one_question=True, settings=sizes)).gradient


@needs(trl=">=0.24")
def test_rloo_with_one_micro_batch():
    assert_unharmed(rloo_without_accumulation)


def paths_of_a_model(folder):
    (model := build("llava")).save_pretrained(folder)
    config = type(model).from_pretrained(folder).config
    return config._name_or_path, config.text_config._name_or_path


def test_a_config_that_keeps_its_own_path(tmp_path):
    assert assert_unharmed(paths_of_a_model, str(tmp_path))[0] == str(tmp_path)


def reference_that_is_already_sharded(_rank):
    import accelerate
    import trl.models.utils

    accelerator, model = accelerate.Accelerator(cpu=True), build("llava")
    accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
    torch.distributed.fsdp.fully_shard(model, mesh=torch.distributed.device_mesh.init_device_mesh("cpu", (2,)))
    prepared = trl.models.utils.prepare_fsdp(model, accelerator)
    return prepared is model, [(weight.requires_grad, weight.to_local().tolist()) for weight in prepared.parameters()]


@needs(trl=">=0.24", torch=">=2.9")
def test_a_reference_model_that_the_user_has_sharded():
    assert_unharmed(on_two_ranks, reference_that_is_already_sharded)


def images_in_several_turns(family):
    processor = tiny(family)[1]
    return dict(processor.apply_chat_template(conversation(0), tokenize=True, return_dict=True, return_tensors="pt"))


@needs(transformers=">=4.53")
@pytest.mark.parametrize("family", ["llava_onevision", "qwen2_5_vl"])
def test_a_processor_that_takes_a_list_of_images_for_each_turn(family):
    assert_unharmed(images_in_several_turns, family)


def sinks_that_reach_the_kernel():
    from transformers.integrations import flash_attention
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    layer, states = torch.nn.Linear(1, 1).half(), torch.ones(1, 2, 3, 4).half()
    layer.config, layer.is_causal = transformers.MistralConfig(), True
    with mock.patch.object(flash_attention, "_flash_attention_forward", lambda *_, s_aux, **__: s_aux):
        return ALL_ATTENTION_FUNCTIONS["flash_attention_2"](layer, states, states, states, None, s_aux=torch.ones(2))[0]


@needs(transformers=">=5.6")
def test_a_layer_that_has_attention_sinks():
    assert_unharmed(sinks_that_reach_the_kernel)
