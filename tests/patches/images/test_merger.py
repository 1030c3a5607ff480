import warnings

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from stacks import has

import vlfix
from vlfix._lab.case import gap
from vlfix._lab.families import TILED, present
from vlfix._lab.families.parts import FIRST_WORD, IMAGE
from vlfix._lab.models import build, logits, noise
from vlfix._lab.samples import ImageGrid, padded, samples

IDS = torch.tensor([[20, *[IMAGE] * 4], [*[IMAGE] * 4, 21]])


@pytest.mark.parametrize("family", present(*TILED))
@settings(max_examples=8)
@given(st.lists(st.integers(0, 3), min_size=2, max_size=3).filter(any), st.data())
def test_each_row_gets_its_own_images_or_an_error(patched, family, counts, data):
    rows, model = samples(family, *[[2, *[ImageGrid()] * count, 2] for count in counts]), build(family)
    batch = padded(rows)
    blank = torch.zeros_like(batch["pixel_values"][:1])
    with_images = iter(batch["pixel_values"].split(1))
    batch["pixel_values"] = torch.cat([next(with_images) if count else blank for count in counts])
    assert gap(logits(model, batch)[:, -1], torch.cat([logits(model, row.inputs)[:, -1] for row in rows])) < 1e-3
    row, column = data.draw(st.sampled_from((batch["input_ids"] > 0).nonzero().tolist()))
    batch["input_ids"][row, column] = FIRST_WORD if batch["input_ids"][row, column] == IMAGE else IMAGE
    with pytest.raises(ValueError, match=r"\d+.*placeholders.*truncation.*sampled"):
        logits(model, batch)


def arguments():
    embeddings, features = noise(2, 5, 48, seed=1).requires_grad_(), noise(2, 4, 48, seed=2).requires_grad_()
    return {"input_ids": IDS, "inputs_embeds": embeddings, "image_hidden_states": features}


@pytest.mark.parametrize("family", present("idefics3", "smolvlm"))
@pytest.mark.slow
def test_no_graph_break_is_added_and_a_mismatch_still_stops(family):
    batch = padded(samples(family, [1, ImageGrid(), 2], [2, ImageGrid(), 2])) | {"use_cache": False}

    def graphs():
        torch._dynamo.reset()
        return torch._dynamo.explain(build(family))(**batch).graph_count

    stock = graphs()
    vlfix.apply(only=["merger-mismatch"])
    assert graphs() <= stock
    batch["input_ids"][0] = FIRST_WORD
    with pytest.raises((RuntimeError, ValueError), match=r"match|placeholders|Expected cond"):
        torch.compile(build(family), backend="eager")(**batch)


def compiled_operations(model, **own):
    operations = []

    def backend(graph, _):
        operations.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch._dynamo.reset()
    return torch.compile(lambda **own: model.inputs_merger(**own), backend=backend)(**own), " ".join(operations)


def test_a_plain_third_party_copy_compiles_to_masked_scatter():
    model = build("outside")
    right = model.inputs_merger(**arguments())
    assert "masked_scatter" not in compiled_operations(model, **arguments())[1]
    vlfix.apply()
    found, operations = compiled_operations(model, **arguments())
    assert found.equal(right) and "masked_scatter" in operations and "setitem" not in operations
    with pytest.raises(RuntimeError, match="do not match"):
        compiled_operations(model, **arguments() | {"input_ids": IDS.clamp(min=FIRST_WORD)})


def test_a_copy_that_does_more_is_left_alone(patched):
    class Scaling(transformers.PreTrainedModel):
        image_token_id = IMAGE

        def inputs_merger(self, input_ids, inputs_embeds, image_hidden_states):
            merged = inputs_embeds.clone()
            merged[input_ids == self.image_token_id] = 2 * image_hidden_states.flatten(0, 1)
            return merged

    model = Scaling(transformers.PretrainedConfig())
    assert compiled_operations(model, **arguments())[0].equal(model.inputs_merger(**arguments()))


def test_its_index_put_warnings_end():
    def warned():
        torch._dynamo.reset()
        model = build("outside")
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            torch.compile(lambda **own: model.inputs_merger(**own), backend="aot_eager")(**arguments()).sum().backward()
        return any("IndexPutBackward0" in str(warning.message) for warning in seen)

    if has(torch=">=2.6,<2.7"):
        assert warned()
    vlfix.apply()
    assert not warned()
