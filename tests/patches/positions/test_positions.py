import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import layouts, runnable

from vlfix._engine.call import Call, Parameters
from vlfix._lab.case import gap
from vlfix._lab.families import M_ROPE, TILED, present
from vlfix._lab.models import build, logits, rollout
from vlfix._lab.references import index_error
from vlfix._lab.samples import ClipGrid, ImageGrid, padded, sample, samples
from vlfix._seams.rope_index import rope_index
from vlfix.patches.positions.patch_positions_probe import patch_ids


def computed_positions(family, batch):
    model = build(family)
    owner = model if hasattr(model, "get_rope_index") else model.model
    return rope_index(owner, Call(owner.get_rope_index, Parameters(owner.get_rope_index), (), batch))


def test_the_rule_on_known_values():
    row = sample("qwen2_vl", [1, ImageGrid(2, 3), ClipGrid(3, 1, 1), 1])
    right = [
        [0, 1, 2, 2, 2, 2, 2, 2, 5, 6, 7, 8, 9, 10, 11],
        [0, 1, 2, 2, 2, 3, 3, 3, 5, 6, 7, 7, 7, 10, 11],
        [0, 1, 2, 3, 4, 2, 3, 4, 5, 6, 7, 7, 7, 10, 11],
    ]
    positions, deltas = computed_positions("qwen2_vl", row.inputs)
    assert positions[:, 0].tolist() == row.positions[:, 0].tolist() == right
    assert deltas.tolist() == [[-3]]


@pytest.mark.parametrize("family", present(*M_ROPE))
@settings(max_examples=15)
@given(layouts)
def test_any_layout_gets_its_known_positions(patched, family, layouts):
    assert index_error(family, *layouts) == 0
    rows = samples(family, *layouts)
    positions = computed_positions(family, padded(rows))[0]
    assert all(positions[:, index, -len(row.ids) :].equal(row.positions[:, 0]) for index, row in enumerate(rows))


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("family", present(*M_ROPE))
def test_rollout_and_training_use_the_known_positions(patched, family, use_cache):
    model = build(family)
    rollout(model, sample(family, [ImageGrid(3, 3), 1]).inputs)
    rows = runnable(family, [[1, ClipGrid(5, 1, 2, 0.75), 2], [ImageGrid(1, 3), 1, ImageGrid(), 9], [3]])
    tokens, sampled = rollout(model, padded(rows), use_cache=use_cache)
    for row, new in zip(rows, tokens.tolist(), strict=True):
        row.say(*new)
    right = torch.cat([logits(model, row.inputs, position_ids=row.positions)[:, -5:-1] for row in rows])
    assert gap(sampled, right) < 1e-3
    assert gap(logits(model, padded(rows))[:, -5:-1], right) < 1e-3


@pytest.mark.parametrize("family", present(*TILED))
@settings(max_examples=10)
@given(st.sampled_from([26, 27, 32]), st.sampled_from(["float32", "bfloat16"]), st.integers(1, 26), st.integers(1, 26))
def test_patches_of_a_partial_tile(patched, family, side, dtype, height, width):
    right = [row * side // height * side + column * side // width for row in range(height) for column in range(width)]
    assert patch_ids(family, side, dtype, height, width).tolist() == right
