"""A balancing weight of the user's own, which TRL refuses for a model that it takes for dense."""

import pytest
from stacks import needs

pytest.importorskip("trl")

import trl

from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.plan import reward_of
from vlfix._lab.steps.written import arguments, dataset

pytestmark = needs(trl=">=1.14", transformers=">=5")


def trainer_by_name(family, folder):
    model, processor = tiny(family)
    model.save_pretrained(folder)
    settings = arguments(router_aux_loss_coef=0.5, beta=0.1)
    return trl.GRPOTrainer(str(folder), reward_of, settings, dataset(), processing_class=processor)


def test_a_mixture_that_is_given_by_name_gets_the_weight_and_keeps_its_config(patched, tmp_path):
    trainer = trainer_by_name("qwen3_vl_moe", tmp_path)
    assert (trainer.aux_loss_enabled, trainer.router_aux_loss_coef) == (True, 0.5)
    saved = type(trainer.model.config).from_pretrained(tmp_path).get_text_config()
    for model in (trainer.model, trainer.ref_model):
        assert vars(model.config.get_text_config()).get("output_router_logits") == vars(saved).get(
            "output_router_logits"
        )


def test_a_dense_model_is_still_refused(patched, tmp_path):
    with pytest.raises(ValueError, match="is not a Mixture-of-Experts model"):
        trainer_by_name("llava", tmp_path)
