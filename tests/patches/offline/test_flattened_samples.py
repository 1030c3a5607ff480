"""SFT's `packing` and `padding_free`, where TRL's collator loses the starts of the samples."""

import pickle

import pytest
from stacks import has

if not has(trl=">=0.19,<0.23.1"):
    pytest.skip("needs TRL from 0.19 to 0.23.0", allow_module_level=True)

from hypothesis import given, settings
from hypothesis import strategies as st

import vlfix
from vlfix._lab.case import TOLERANCE
from vlfix._lab.models import build
from vlfix.patches.offline.flattened_samples_probe import direction_error, flattening_trainer


@settings(max_examples=5)
@given(st.sampled_from(["packing", "padding_free"]), st.lists(st.integers(2, 12), min_size=2, max_size=5))
def test_the_gradient_is_that_of_each_sample_alone(patched, setting, lengths):
    assert direction_error(setting, lengths=lengths, pad_to_multiple_of=8) < TOLERANCE


def test_a_trainer_that_was_built_before_apply(tmp_path):
    trainer = flattening_trainer(build("llava"), tmp_path, (3, 2), padding_free=True)
    vlfix.apply(strict=True)
    trainer.train()
    collator = pickle.loads(pickle.dumps(trainer.data_collator))
    assert collator(list(trainer.train_dataset))["attention_mask"].tolist() == [[1, 1, 1], [1, 1, 0]]


def test_positions_do_not_stand_for_flash_attention(patched, tmp_path):
    trainer = flattening_trainer(build("llava"), tmp_path, (3, 2), padding_free=True)
    trainer.data_collator.return_position_ids = True
    assert trainer.data_collator(list(trainer.train_dataset))["attention_mask"].tolist() == [[1, 1, 1], [1, 1, 0]]


@pytest.mark.parametrize(
    ("lengths", "chosen"),
    [((5, 3), {}), ((5,), {"padding_free": True}), ((9, 12), {"packing": True, "packing_strategy": "wrapped"})],
)
def test_a_batch_that_is_no_pack_stays_trls(tmp_path, lengths, chosen):
    def batch():
        trainer = flattening_trainer(build("llava"), tmp_path, lengths, **chosen)
        return {name: value.tolist() for name, value in trainer.data_collator(list(trainer.train_dataset)).items()}

    stock = batch()
    vlfix.apply(strict=True)
    assert batch() == stock and not vlfix.status()["flattened-samples"].acted
