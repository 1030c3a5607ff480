"""A text row's group that spans a micro-batch with images and one without."""

import pytest
from stacks import needs

pytest.importorskip("trl")

import vlfix
from vlfix._lab.case import relative_gap
from vlfix._lab.steps.written import WrittenStep, dataset


@needs(trl=">=0.24")
@pytest.mark.parametrize(("images", "micro_batch"), [((0, 1), 2), ((1, 0, 0, 1), 4)])
def test_the_gradient_is_that_without_the_speed_ups(images, micro_batch):
    sizes = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": 3, "num_generations": 3}
    gradients = []
    for speedups in (False, True):
        vlfix.apply(strict=True, speedups=speedups)
        gradients += WrittenStep("qwen2_5_vl", dataset(images), max_completion_length=12, **sizes).run().gradients
    assert vlfix.status()["shared-prompt"].acted and relative_gap(gradients[1], gradients[0]) < 1e-4
