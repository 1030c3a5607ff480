"""SFT, DPO and KTO give the gradient of each sample alone, and keep the bits of a step that stock gets right."""

import copy
import functools
import pickle
import subprocess
import sys
import tempfile
from dataclasses import replace

import pytest

pytest.importorskip("trl")

import datasets
import hypothesis
import torch
import transformers
from any_trainer import trained, trainer_of
from hypothesis import strategies as st
from stacks import has, needs, slow_before_5

import vlfix
from vlfix._lab.case import TOLERANCE
from vlfix._lab.families.parts import PAD
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.alone import gradient_gap
from vlfix._lab.steps.offline import (
    FIRST_WITH_IMAGES,
    OfflineStep,
    as_files,
    as_they_are,
    offline_error,
    offline_trainer,
    right_gradient,
    take_offline_step,
)
from vlfix._lab.steps.plan import Plan
from vlfix.patches.offline.offline_imageless_rank_probe import shard
from vlfix.patches.runs.accumulation_weights_probe import split_error

pytestmark = needs(trl=">=0.20")
TRAINERS = [name for name, releases in FIRST_WITH_IMAGES.items() if has(trl=releases)] or ["DPO"]
WITH_SFT = needs(trl=">=0.22")


@slow_before_5
@hypothesis.settings(max_examples=10)
@hypothesis.given(
    trainer=st.sampled_from(TRAINERS),
    family=st.sampled_from(["qwen2_5_vl", "gemma3", "idefics3"]),
    rows=st.lists(st.sampled_from(["s", "w", "-", "st"]), min_size=2, max_size=3),
    source=st.sampled_from(["column", "messages"]),
    micro_batch=st.sampled_from([1, 2, None]),
    is_lora=st.booleans(),
)
def test_any_layout_and_split(trainer, family, rows, source, micro_batch, is_lora):
    vlfix.apply(strict=True)
    plan = Plan(family, ["t", *rows], source=source, is_lora=is_lora)
    assert offline_error(OfflineStep(plan, trainer, None if trainer == "KTO" else micro_batch)) < TOLERANCE


@pytest.mark.parametrize("source", ["column", "messages"])
@pytest.mark.parametrize("trainer", TRAINERS)
@slow_before_5
def test_videos(patched, trainer, source):
    assert offline_error(OfflineStep(Plan("qwen2_5_vl", ["v", "s"], source=source), trainer)) < TOLERANCE


@WITH_SFT
def test_a_stream(patched, tmp_path):
    def streamed(rows):
        return as_files(rows, str(tmp_path)).to_iterable_dataset()

    assert offline_error(OfflineStep(Plan("llava", ["w", "-"], source="messages"), stored=streamed)) < TOLERANCE
    with pytest.raises(ValueError, match="for a stream an `images` column"):  # only its first row is looked at
        take_offline_step(OfflineStep(Plan("llava", ["-", "w"], source="messages"), stored=streamed))


@WITH_SFT
def test_images_that_arrow_stores_inside_messages(patched):
    step = OfflineStep(Plan("llava", ["s", "w"], source="messages"), stored=datasets.Dataset.from_list)
    assert offline_error(step) < TOLERANCE


@needs(trl=">=1.20")
def test_assistant_only_loss(patched):
    plan = Plan("qwen2_5_vl", ["s", "w"], source="messages")
    assert offline_error(OfflineStep(plan, labels="assistant", micro_batch=1)) < TOLERANCE


@WITH_SFT
def test_a_cut_after_the_image_cuts_every_per_token_input(patched):
    step = OfflineStep(Plan("gemma3", ["s", "s"]), labels="all")
    with tempfile.TemporaryDirectory() as folder:
        trainer = offline_trainer(step, folder)
        shortest = int(trainer.data_collator([trainer.train_dataset[0]])["attention_mask"].sum())
    assert offline_error(replace(step, max_length=shortest - 1)) < TOLERANCE


@needs(trl="<0.29")
def test_precomputed_reference_log_probs(patched):
    plan = Plan("llava", ["s", "w"], source="messages", settings={"precompute_ref_log_probs": True})
    assert offline_error(OfflineStep(plan, "DPO")) < TOLERANCE


@WITH_SFT
def test_packing_is_refused_for_media_inside_messages(patched, tmp_path):
    step = OfflineStep(Plan("llava", ["s", "w"], source="messages", settings={"packing": True}), max_length=128)
    with pytest.raises(ValueError, match="Packing is not supported for vision"):
        offline_trainer(step, str(tmp_path))


def bits_on_stock_and_patched(step, only=None):
    stock = take_offline_step(step)
    vlfix.apply(strict=True, only=only)
    patched = take_offline_step(step)
    return stock.keys() == patched.keys() and all(map(torch.equal, stock.values(), patched.values()))


@needs(trl=">=1.8")
@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_column_without_accumulation_keeps_its_bits(trainer):
    assert bits_on_stock_and_patched(OfflineStep(Plan("llava", ["s", "w"]), trainer))


@needs(trl=">=1.8")
def test_a_subclass_that_makes_its_own_loss_keeps_its_bits():
    def subclass(cls):
        class Squared(cls):
            def compute_loss(self, *args, **kwargs):
                return super().compute_loss(*args, **kwargs) ** 2

        return Squared

    step = OfflineStep(Plan("qwen2_5_vl", ["s", "w"], subclass=subclass), micro_batch=1)
    assert bits_on_stock_and_patched(step, only=["accumulation-weights"])


@WITH_SFT
def test_a_users_collator_gets_the_rows_as_they_are(patched, tmp_path):
    step, collator = OfflineStep(Plan("llava", ["s", "w"], source="messages"), stored=as_they_are), list
    step = replace(step, plan=replace(step.plan, settings={"dataset_kwargs": {"skip_prepare_dataset": True}}))
    trainer = offline_trainer(step, str(tmp_path), data_collator=collator)
    assert trainer.data_collator is collator and trainer.train_dataset[0].keys() == {"prompt", "completion"}


def error_of_a_rank(step, is_sharded, _rank):
    return gradient_gap(take_offline_step(step, shard if is_sharded else id), right_gradient(step))


@needs(trl=">=0.29", torch=">=2.9")
@pytest.mark.parametrize(("trainer", "is_sharded"), [("SFT", False), ("SFT", True), ("DPO", True)])
def test_two_ranks_with_accumulation_and_a_row_without_an_image(patched, trainer, is_sharded):
    step = OfflineStep(Plan("qwen2_5_vl", ["s", "-", "w", "t"], source="messages"), trainer, micro_batch=1)
    assert max(on_two_ranks(functools.partial(error_of_a_rank, step, is_sharded))) < TOLERANCE


@WITH_SFT
@pytest.mark.slow
def test_a_spawned_worker_collates_with_the_fixes(patched, tmp_path):
    trainer = offline_trainer(OfflineStep(Plan("llava", ["s", "w"], source="messages")), str(tmp_path))
    given = pickle.dumps((trainer.data_collator, list(trainer.train_dataset)))
    code = (
        "import pickle, sys; collate, rows = pickle.load(sys.stdin.buffer); print(len(collate(rows)['pixel_values']))"
    )
    assert subprocess.run([sys.executable, "-c", code], input=given, capture_output=True).stdout.split()[-1] == b"2"


@needs(transformers=">=4.57")
@pytest.mark.parametrize("method", ["compute_loss", "_prepare_inputs"])
def test_labels_that_a_subclass_masks_keep_stocks_bits(method):
    """Each row has as many labels left, so stock's mean of means is right. Their counts differed before."""

    def masking(self, *args, **kwargs):
        inputs = args[method == "compute_loss"]
        inputs["labels"][:, :-2] = -100
        return getattr(transformers.Trainer, method)(self, *args, **kwargs)

    def weights():
        model = copy.deepcopy(tiny("qwen2_5_vl")[0])
        trainer = trainer_of(
            "plain",
            "qwen2_5_vl",
            model=model,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            max_steps=2,
        )
        trainer.__class__ = type("Own", (transformers.Trainer,), {method: masking})
        return torch.cat([weight.flatten() for weight in trained(trainer).model.parameters()])

    stock = weights()
    vlfix.apply(only=["accumulation-weights"], strict=True)
    assert weights().equal(stock) and "disabled" in vlfix.status()["accumulation-weights"].reason


@needs(transformers=">=4.50,<5")
@pytest.mark.parametrize("answers", [(3, 3), (1, 6)])
def test_labels_on_padding_count_for_nothing_in_a_model_that_drops_them(patched, answers):
    widths = iter([2, 7] * 2)

    def with_labelled_padding(row):
        width, shape = next(widths), row["input_ids"].shape
        row = row | {"attention_mask": torch.ones(shape).long()}
        return {
            name: torch.nn.functional.pad(value, (0, width), value=PAD * (name in ("input_ids", "labels")))
            if value.shape == shape
            else value
            for name, value in row.items()
        }

    assert split_error("gemma3", answers, edit=with_labelled_padding) < TOLERANCE


@needs(trl="<0.29")
@pytest.mark.parametrize(("rows", "is_trls"), [(["s", "w"], True), (["s", "sw"], False), (["s", "-"], False)])
def test_early_dpo_keeps_its_own_dataset_where_that_is_right(patched, tmp_path, rows, is_trls):
    step = OfflineStep(Plan("llava", rows), "DPO", stored=datasets.Dataset.from_list)
    assert ("pixel_values" in offline_trainer(step, str(tmp_path)).train_dataset.column_names) is is_trls
    assert offline_error(step) < TOLERANCE


@WITH_SFT
def test_sft_learns_a_batch_norms_statistics(patched):
    trainer = trainer_of("SFT", model=copy.deepcopy(tiny("llava")[0]))
    projector = trainer.model.model.multi_modal_projector
    projector.act = torch.nn.Sequential(projector.act, norm := torch.nn.LazyBatchNorm1d())
    projector(torch.ones(2, trainer.model.config.image_seq_length, projector.linear_1.in_features))
    trained(trainer)
    assert norm.num_batches_tracked == 2
