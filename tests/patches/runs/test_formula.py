"""A step's gradient against the loss's formula, however the batch is split."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stacks import has, needs

pytest.importorskip("trl")

from trl import GRPOConfig

import vlfix
from vlfix._lab.steps.formula import gradient_error

ADDED_IN = {"grpo": "0.20", "bnpo": "0.20", "dr_grpo": "0.20", "dapo": "0.22", "cispo": "0.26", "sapo": "0.26"}
ADDED_IN |= {"luspo": "1.10"}  # its formula was another before


@needs(trl=">=0.20")
@settings(max_examples=25 if has(transformers=">=4.57") else 10)
@given(
    loss_type=st.sampled_from([name for name, release in ADDED_IN.items() if has(trl=f">={release}")]),
    sizes=st.sampled_from([(8, 1, 1), (4, 2, 2), (1, 8, 8), (4, 1, 2), (2, 2, 4), (2, 1, 4)]),
    beta=st.sampled_from([0.0, 0.3]),
    temperature=st.sampled_from([1.0, 0.7]),
    masks=st.booleans(),
    scales=st.booleans(),
    is_checkpointed=st.booleans(),
)
def test_any_settings(loss_type, sizes, beta, temperature, masks, scales, is_checkpointed):
    vlfix.apply(strict=True)
    names = ("per_device_train_batch_size", "gradient_accumulation_steps", "steps_per_generation")
    own = dict(zip(names, sizes, strict=True)) | {"loss_type": loss_type, "beta": beta, "temperature": temperature}
    own |= {"mask_truncated_completions": masks, "max_completion_length": 4, "scale_rewards": scales}
    own |= {"scale_rewards": "group" if scales else "none"} if has(trl=">=0.22") else {}
    own |= {"use_bias_correction_kl": False} if "use_bias_correction_kl" in GRPOConfig.__dataclass_fields__ else {}
    assert gradient_error("llava", gradient_checkpointing=is_checkpointed, **own) < 1e-4
