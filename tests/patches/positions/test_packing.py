import pytest
import torch
from hypothesis import given, settings
from layouts import PACKABLE, check_pack, layouts, pack_options
from torch.utils._python_dispatch import TorchDispatchMode

import vlfix
from vlfix._lab.case import gap
from vlfix._lab.families import present
from vlfix._lab.models import build, logits
from vlfix._lab.samples import ClipGrid, ImageGrid, packed, padded, sample, samples, two_prompts
from vlfix.patches.positions import _packs
from vlfix.patches.positions.packed_samples_probe import alone, pack_error


def text_model(model):
    return getattr(model.model, "language_model", model.model)


@pytest.mark.parametrize("attention", [pytest.param("eager", marks=pytest.mark.slow), "sdpa"])
@pytest.mark.parametrize("family", PACKABLE)
@settings(max_examples=15)
@given(layouts, pack_options)
def test_a_pack_scores_as_its_samples_do_alone(patched, family, attention, layouts, options):
    check_pack(family, attention, layouts, **options)


def test_several_packs_in_a_batch(patched):
    model, packs = build("qwen2_vl"), [samples("qwen2_vl", [3], [ImageGrid(), 2]), samples("qwen2_vl", [7], [2], [2])]
    first, second = map(packed, packs)
    batch = first | {name: torch.cat([first[name], second[name]], -2) for name in second}
    assert gap(logits(model, batch), torch.cat([alone(model, rows) for rows in packs])) < 1e-3


@pytest.mark.parametrize("family", PACKABLE)
def test_one_sample_with_no_mask_and_no_positions(patched, family):
    row, model = sample(family, [2, ImageGrid(3, 3), 2]), build(family)
    assert gap(logits(model, row.inputs | {"attention_mask": None}), alone(model, [row])) < 1e-3


def test_the_text_model_called_directly(patched):
    """As verl's forward calls it."""
    model, rows = text_model(build("qwen2_vl")), samples("qwen2_vl", [2, ImageGrid(), 3], [ImageGrid(1, 3), 2])

    def hidden(pack):
        return model(inputs_embeds=model.embed_tokens(pack["input_ids"]), position_ids=pack["position_ids"])[0]

    assert gap(hidden(packed(rows)), torch.cat([hidden(packed([row])) for row in rows], 1)) < 1e-4


@pytest.mark.parametrize("family", present("qwen2_5_vl"))
def test_a_sample_that_opens_with_a_video(patched, family):
    rows = samples(family, [3], [ClipGrid(3, 2, 2, 0.125), 2])
    bare = rows[1]
    bare.ids, bare.kinds = bare.ids[1:], bare.kinds[1:]
    bare.places = [tuple(value - 1 for value in place) for place in bare.places[1:]]
    model, pack = build(family), packed(rows)
    assert pack_error(model, rows, pack) < 1e-3
    with pytest.raises(ValueError, match=r"ambiguous.*four rows"):
        text_model(model)(input_ids=pack["input_ids"], position_ids=pack["position_ids"])


@pytest.mark.parametrize("family", PACKABLE)
def test_a_padded_batch_is_not_searched_and_keeps_its_bits(family, monkeypatch):
    batch = padded(two_prompts(family))
    stock = logits(build(family), batch)
    vlfix.apply(only=["packed-samples"])
    monkeypatch.setattr(_packs, "sample_numbers", None)
    assert logits(build(family), batch).equal(stock)


def test_a_long_pack_makes_one_tensor_of_its_length_squared(patched):
    class Squares(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and result.shape[-2:] == (length, length):
                made[result.untyped_storage().data_ptr()] = result  # kept, so that no address comes twice
            return result

    pack, made = packed(samples("qwen2_vl", [300, ImageGrid(), 3], [400])), {}
    length = pack["input_ids"].shape[1]
    with Squares():
        logits(build("qwen2_vl", "sdpa"), pack)
    assert len(made) == 1
