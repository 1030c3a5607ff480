import flash_stand_in
import pytest
import torch
from hypothesis import given, settings
from layouts import PACKABLE, check_pack, layouts, pack_options
from stacks import needs
from torch.utils._python_dispatch import TorchDispatchMode

import vlfix
from vlfix._lab.case import gap
from vlfix._lab.models import build, logits
from vlfix._lab.samples import ImageGrid, packed, padded, samples, two_prompts
from vlfix.patches.offline.flattened_samples_probe import direction_error

FLASH = "flash_attention_2"


@pytest.mark.parametrize("family", PACKABLE)
@settings(max_examples=15)
@given(layouts, pack_options)
def test_a_pack_scores_as_its_samples_do_alone(patched, family, layouts, options):
    check_pack(family, FLASH, layouts, **options)


def test_stock_lets_samples_read_each_other():
    rows = samples("qwen2_vl", [4], [5])
    right = logits(build("qwen2_vl", FLASH), rows[1].inputs)
    pack = packed(rows, 3) | {"attention_mask": torch.ones(1, 9).long()}
    pack = {name: torch.nn.functional.pad(value, (1, 0)) for name, value in pack.items()}
    assert gap(logits(build("qwen2_vl", FLASH), pack)[:, -5:], right) > 0.1


@pytest.mark.parametrize("position_rows", [3, 4])
def test_the_kernel_gets_lengths_and_no_square_is_built(patched, position_rows):
    rows, shapes = samples("qwen2_vl", [40, ImageGrid(), 9], [31], [17]), []
    model, pack = build("qwen2_vl", FLASH), packed(rows, position_rows)

    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            shapes.append(tuple(getattr(result, "shape", ())))
            return result

    with Shapes():
        logits(model, pack)
    assert flash_stand_in.kernels.calls[-1] == [55, 31, 17]
    assert max(shape.count(103) for shape in shapes) == 1


@pytest.mark.parametrize("family", PACKABLE)
def test_a_padded_batch_scores_as_on_sdpa(patched, family):
    batch = padded(two_prompts(family))
    assert gap(logits(build(family, FLASH), batch)[:, -3:], logits(build(family, "sdpa"), batch)[:, -3:]) < 1e-3


@needs(trl=">=0.19,<0.23.1")
@pytest.mark.parametrize("setting", ["packing", "padding_free"])
def test_a_pack_of_early_sft_trains_each_sample_by_itself(setting):
    assert direction_error(setting, FLASH) > 0.1
    vlfix.apply(strict=True)
    assert direction_error(setting, FLASH, pad_to_multiple_of=16) < 1e-3
    assert sorted(flash_stand_in.kernels.calls[-1])[-4:] == [3, 5, 7, 9]
