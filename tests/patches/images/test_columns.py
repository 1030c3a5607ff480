"""Media that the model would never see stop the run. A column with another use does not."""

import base64
import copy
import functools
import io
import tempfile
import warnings

import datasets
import numpy
import pytest
import transformers
from stacks import WITH_ONLINE_DPO, needs, slow_before_5

pytest.importorskip("trl")

from row_sets import as_a_dataset

import vlfix
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import trainer_for
from vlfix._lab.training import RecordingTrainer, dataset, noise_image, reward_of
from vlfix._seams.trainers.rows import images_of, in_parts
from vlfix._seams.trainers.samples import sample_of
from vlfix._seams.trainers.unseen import unseen_in

ONE, OTHER, CLIP = noise_image(0), noise_image(4), numpy.zeros((4, 16, 16, 3), "uint8")
ONE.save(_file := io.BytesIO(), "PNG")
PNG = _file.getvalue()
STOP, WARN, SPARE = [True], [False], []


@pytest.mark.parametrize(
    ("cells", "verdict"),
    [
        ({"img": ONE}, STOP),
        ({"chart": [None, ONE]}, STOP),
        ({"image_path": "train/a b.JPG"}, STOP),
        ({"photo_url": "https://example.com/a.png?size=2"}, STOP),
        ({"x": PNG}, STOP),
        ({"x": {"bytes": PNG, "path": None}}, STOP),
        ({"x": base64.b64encode(PNG).decode()}, STOP),
        ({"video": CLIP}, STOP),
        ({"video": CLIP.tolist()}, STOP),
        ({"images": [], "video": "a.mp4"}, STOP),
        ({"images": [], "image": ONE}, STOP),
        ({"image": ONE, "image_2": OTHER}, STOP),
        ({"image": ONE, "image2": "b.png"}, STOP),
        ({"image": ONE, "second_image": OTHER}, STOP),
        ({"images": [ONE], "image_0": ONE, "image_1": OTHER}, STOP),
        ({"image": ONE, "original": OTHER}, WARN),
        ({"image": ONE, "video": "a.mp4"}, WARN),
        ({"source": "site/logo.png"}, WARN),
        ({"points": numpy.zeros((9, 9, 3))}, WARN),
        ({"image": ONE, "file": "a.png"}, SPARE),
        ({"image": None, "image_path": "a.png"}, SPARE),
        ({"image": ONE, "mask": OTHER}, SPARE),
        ({"image": ONE, "truth": OTHER.convert("L")}, SPARE),
        ({"image": ONE, "decoded": ONE.copy()}, SPARE),
        ({"image": ONE, "image_2": None}, SPARE),
        ({"images": [ONE, ONE], "image_1": OTHER, "image_2": OTHER}, SPARE),
        ({"answer": "a png", "boxes": [[[1, 2, 3]] * 2] * 9, "blob": b"bytes", "meta": {"a": 1}}, SPARE),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_each_row(cells, verdict):
    sample = sample_of([{"role": "user", "content": "Hi"}], images_of(cells))
    taken = {"images" if "images" in cells else "image"}
    assert [unseen.is_certain for unseen in unseen_in(cells, sample, taken)] == verdict


def rows_with(**cells):
    return as_a_dataset([{"row": row["row"], "prompt": in_parts(row["prompt"])} | cells for row in dataset()])


def reads_it(column, kwargs):
    return kwargs[column][0]


class Judge:
    column = "target"

    def __call__(self, **kwargs):
        return reads_it(self.column, kwargs) and reward_of(**kwargs)

    __name__ = "judge"


async def awaited(**kwargs):
    return Judge()(**kwargs)


REWARDS = {
    "by name": lambda target, **others: reward_of(**others),
    "only sometimes": lambda **given: given["target"] if not given else reward_of(**given),
    "through a helper": Judge(),
    "awaited": awaited,
}


@pytest.mark.parametrize("how", [*list(REWARDS)[:3], pytest.param("awaited", marks=needs(trl=">=0.27"))])
def test_a_column_that_a_reward_reads_keeps_stocks_bits(how):
    def gradient():
        with warnings.catch_warnings():
            warnings.simplefilter("error", vlfix.VlfixWarning)
            return RecordingTrainer("llava", rows_with(target=ONE), reward=REWARDS[how]).run().recorder.steps[0]

    vlfix.apply(skip=["unseen-columns"], strict=True)
    before = gradient()
    vlfix.apply(only=["unseen-columns"], strict=True)
    assert gradient().equal(before)


@slow_before_5
def test_a_subclass_that_brings_the_column_itself(patched):
    class Mapped(RecordingTrainer):
        def _generate_and_score_completions(self, inputs):
            plain = dataset()
            return super()._generate_and_score_completions([row | plain[row["row"]] for row in inputs])

    trainer = Mapped("llava", rows_with(img=OTHER)).run()
    trainer.train_dataset = dataset()
    assert trainer.loss_error() < 1e-3


@slow_before_5
def test_a_text_model_may_have_any_column(patched):
    model, processor = copy.deepcopy(tiny("llava"))
    processor.tokenizer.chat_template = processor.chat_template
    text_model = transformers.AutoModelForCausalLM.from_config(model.config.text_config)
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_for(Plan("llava", ["-", "-"]), text_model, processor.tokenizer, folder)
        trainer.train_dataset = datasets.Dataset.from_dict({"prompt": ["Hi"] * 2, "img": [ONE] * 2})
        assert trainer.train().global_step == 1


def stop_of(trainer_name, edit, takes_tokenizer=False, **settings):
    model, processor = copy.deepcopy(tiny("llava"))
    processor.tokenizer.chat_template = processor.chat_template
    plan = Plan("llava", ["s", "s"], trainer_name, is_lora=trainer_name != "Distillation", settings=settings)
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_for(plan, model, processor.tokenizer if takes_tokenizer else processor, folder)
        rows = [{"prompt": in_parts([{"role": "user", "content": "Hi"}]), **edit} for _ in range(2)]
        trainer.train_dataset = datasets.Dataset.from_list(rows)
        with pytest.raises(ValueError, match="vlfix: ") as caught:
            trainer.train()
    assert all(weight.grad is None for weight in trainer.model.parameters())
    return str(caught.value)


@pytest.mark.parametrize(
    "trainer",
    [
        pytest.param(name, marks=needs(trl=releases))
        for name, releases in (
            ("GRPO", ">=0.20"),
            ("RLOO", ">=0.24"),
            ("Distillation", ">=1.10"),
            ("OnlineDPO", WITH_ONLINE_DPO),
        )
    ],
)
def test_every_trainer_stops_before_a_gradient(patched, trainer):
    assert "`img` holds images" in stop_of(trainer, {"img": ONE})


@needs(trl=WITH_ONLINE_DPO)
def test_online_dpo_knows_no_images_column(patched):
    assert "in a column named `image`" in stop_of("OnlineDPO", {"images": [ONE]})


def test_a_column_that_the_trainer_has_removed(patched):
    assert "`img` holds images" in stop_of("GRPO", {"img": ONE}, remove_unused_columns=True)


def test_a_tokenizer_in_place_of_the_processor(patched):
    prompt = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hi"}]}]
    assert "Pass the model's processor" in stop_of("GRPO", {"image": ONE, "prompt": prompt}, takes_tokenizer=True)


def stop_of_this_rank(rows, _rank):
    with pytest.raises(ValueError) as caught:
        RecordingTrainer("llava", as_a_dataset(rows), per_device_train_batch_size=4).run()
    return str(caught.value)


def test_one_ranks_row_stops_both(patched):
    rows = [row | {"image_2": OTHER if row["row"] == 3 else None} for row in dataset()]
    assert all("`image_2`" in message for message in on_two_ranks(functools.partial(stop_of_this_rank, rows)))
