import copy

import pytest
import torch
import transformers
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

import vlfix
from vlfix._lab.families import MAIN, present
from vlfix._lab.models import build, logits
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.samples import two_prompts
from vlfix.patches.positions.rotary_precision_probe import frequencies

SCALINGS = [
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "dynamic", "factor": 3.0},
    {"rope_type": "yarn", "factor": 3.0},
    {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 16,
    },
]


def llama(scaling=None):
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=8, max_position_embeddings=32, rope_scaling=copy.copy(scaling), **sizes
    )
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize("family", present(*MAIN))
def test_casts_copies_and_checkpoints(family, tmp_path):
    stock = build(family)
    vlfix.apply()
    model = copy.deepcopy(build(family).half()).bfloat16().to("cpu", torch.bfloat16)
    assert frequencies(model).equal(frequencies(stock))
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    assert model.state_dict().keys() == stock.state_dict().keys()
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, torch_dtype=torch.bfloat16, low_cpu_mem_usage=True)
    assert frequencies(loaded).equal(frequencies(stock))


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
def test_scaled_rope(scaling):
    stock = llama(scaling)
    vlfix.apply()
    model = llama(scaling).bfloat16()
    for length in (8, 80, 8):  # dynamic scaling changes the frequencies, and changes them back
        for each in (stock, model):
            each(torch.zeros(1, length).long())
        assert frequencies(model).equal(frequencies(stock))


def test_through_the_meta_device():
    right = frequencies(llama())
    vlfix.apply()
    with torch.device("meta"):
        model = llama()
    assert frequencies(model.bfloat16().to_empty(device="cpu")).equal(right)
    assert frequencies(model.to("meta", torch.float16)).is_meta


def test_the_users_own_frequencies_are_kept(patched):
    model = llama()
    model.model.rotary_emb.inv_freq /= 3
    right = frequencies(model)
    assert frequencies(model.bfloat16()).equal(right)


def under_fsdp(rank):
    precision = MixedPrecision(param_dtype=torch.bfloat16, buffer_dtype=torch.bfloat16)
    options = {"mixed_precision": precision, "use_orig_params": True, "device_id": torch.device("cpu")}
    model = FullyShardedDataParallel(build("qwen2_vl"), **options)
    logits(model, two_prompts("qwen2_vl")[rank].inputs).sum().backward()
    return frequencies(model).tolist()


def test_fsdp_buffer_dtype():
    right = frequencies(build("qwen2_vl")).tolist()
    assert on_two_ranks(under_fsdp) != [right, right]
    vlfix.apply()
    assert on_two_ranks(under_fsdp) == [right, right]
