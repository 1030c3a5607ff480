"""The tensor that stands for a batch's media: what it survives, what it refuses, and what it costs."""

import copy
import gc
import pickle
import tempfile
import weakref
from unittest import mock

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from stacks import MEDIA, has, needs, slow_before_5

pytest.importorskip("trl")

import transformers

from vlfix._lab.case import TOLERANCE, gap
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.judge import judge
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import take_step
from vlfix._lab.steps.trainers import trainer_for
from vlfix._seams.trainers import tickets
from vlfix._seams.trainers.encoder import Encoder
from vlfix._seams.trainers.samples import Sample


def issued(count):
    return tickets.tickets_for([tickets.Stub(Encoder(None), Sample(str(row))) for row in range(count)])


def rows_of(tensor):
    gc.collect()
    return [int(stub.sample.prompt) for stub in tickets.stubs_of(tensor)]


@given(st.lists(st.integers(0, 3), min_size=1, max_size=6), st.sampled_from([torch.half, torch.bfloat16, torch.double]))
@settings(max_examples=10)
def test_any_choice_of_rows_in_any_dtype_keeps_them(rows, dtype):
    chosen = torch.cat(issued(4).to(dtype)[rows].split(2))
    assert rows_of(copy.deepcopy(chosen)) == rows
    stored, chosen = pickle.dumps(chosen), None
    gc.collect()
    assert rows_of(pickle.loads(stored)) == rows


@given(st.integers(0, 1), st.integers(0, 16), st.integers(0, 18), st.sampled_from([0.0, 1.0, 2.0, -1.0, 0.5]))
@settings(max_examples=30)
def test_a_change_to_any_one_entry_is_refused(row, line, column, value):
    edited = (kept := issued(2)).clone()
    edited[row, line, column] = value
    assume(not edited.equal(kept))
    with pytest.raises(ValueError, match="are not pixels"):
        tickets.stubs_of(edited)


def test_a_resized_ticket_is_refused_by_name():
    resized = torch.nn.functional.interpolate(issued(2)[:, None], size=(8, 8))
    assert tickets.are_tickets(resized) and not tickets.are_tickets(torch.zeros(2, 3, 8, 8).to(resized))
    with pytest.raises(ValueError, match="are not pixels"):
        tickets.stubs_of(resized)


def test_a_ring_buffer_keeps_no_more_than_twice_its_rows():
    buffer, alive = torch.zeros(2, *issued(1).shape[1:]), weakref.WeakSet()
    for step in range(20):
        buffer[step % 2] = (own := issued(1))[0]
        alive.update(tickets.stubs_of(own))
    assert rows_of(buffer) == [0, 0] and len(alive) <= 4


def images_prepared(plan):
    """For each row of the second rollout. The first also has the blank images with which vlfix tries the processor."""
    (model, processor), counts = tiny(plan.family), []
    kind = type(processor.image_processor)

    def preprocess(self, images, *args, stock=kind.preprocess, **options):
        if trainer.state.global_step >= trainer.num_iterations:
            counts.append(len(transformers.image_utils.make_flat_list_of_images(images)))
        return stock(self, images, *args, **options)

    with mock.patch.object(kind, "preprocess", preprocess), tempfile.TemporaryDirectory() as folder:
        (trainer := trainer_for(plan, model, processor, folder)).train()
    return sum(counts) / 4, trainer


@needs(trl=">=0.20")
def test_several_passes_over_a_rollout_share_their_encodings(patched):
    """Once for the rollout and once for the loss, as TRL does from 0.24. Afterwards no encoding is left."""
    count, trainer = images_prepared(Plan("mllama", ["s", "w"], settings={"num_iterations": 3, "max_steps": 6}))
    assert count == 3  # the pass for the old log-probs comes before the shuffle, and so has other chunks
    assert not any(stub.encoding for batch in trainer._buffered_inputs for stub in tickets.stubs_of(batch[MEDIA]))
    assert images_prepared(Plan("mllama", ["s", "w"], settings={"max_steps": 2}))[0] == 2


@needs(trl=">=0.20")
@slow_before_5
def test_a_compiled_model_takes_them(patched):
    def subclass(cls):
        class Compiled(cls):
            def _compute_loss(self, model, inputs):
                return super()._compute_loss(torch.compile(model, backend="eager"), inputs)

        return Compiled

    assert judge(Plan("paligemma", ["s", "s"], subclass=subclass)).worst < TOLERANCE


@needs(trl=">=1.15")
def test_a_deep_copy_of_a_model_with_its_own_head_scores_with_its_own_weights(patched, tmp_path):
    model, processor = tiny("cohere2_vision")
    trainer_for(Plan("cohere2_vision", ["s"]), model, processor, str(tmp_path))
    twin, (plain, _), ids = copy.deepcopy(model).eval(), tiny("cohere2_vision"), torch.arange(40, 48)[None]
    for own in (twin, plain):
        own.get_output_embeddings().weight.data *= 2
    right = plain(input_ids=ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    assert gap(twin(input_ids=ids, labels=ids, fused_lm_head=True).log_probs, right) < TOLERANCE


def rows_and_their_images(subclass):
    """What the batch's tickets lead to, for rows whose prompts have the same ids."""
    batches = []

    def prepare(trainer):
        stock = trainer._generate_and_score_completions
        trainer._generate_and_score_completions = lambda rows: batches.append(stock(rows)) or batches[-1]

    take_step(Plan("paligemma", ["s", "s"], has_one_question=True, subclass=subclass), prepare)
    parts = [stub.sample.media("image")[0] for stub in tickets.stubs_of(batches[0][MEDIA])]
    return [part["image"] if isinstance(part, dict) else part for part in parts]


OWN_IMAGES = [Plan("paligemma", ["s", "s"]).media(row)[0]["image"] for row in (0, 0, 1, 1)]


@needs(trl=">=0.24")
def test_rows_that_a_subclass_samples_in_another_order_keep_their_images(patched):
    def subclass(cls):
        class Sorting(cls):
            def _generate(self, *by_row):
                results = super()._generate(*(own[::-1] for own in by_row))
                return tuple(own[::-1] if isinstance(own, list) else own for own in results)

        return Sorting

    assert rows_and_their_images(subclass) == OWN_IMAGES


@needs(trl=">=1.10")
def test_a_subclass_may_sample_from_other_images_than_it_trains_on(patched):
    def subclass(cls):
        class Noisy(cls):
            def _generate(self, prompts):
                turns, clean = copy.deepcopy(prompts), [[own[0]["content"][0]["image"]] for own in prompts]
                for own in turns:
                    own[0]["content"][0]["image"] = own[0]["content"][0]["image"].rotate(90)
                results = list(super()._generate(turns))
                results[-1 if has(trl=">=1.21") else -2] = clean
                return tuple(results)

        return Noisy

    assert rows_and_their_images(subclass) == OWN_IMAGES
