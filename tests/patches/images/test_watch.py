"""A run whose model never sees its rows' media stops, in any trainer. One that has another use for them goes on."""

import base64
import copy
import functools
import importlib
import io
import tempfile
import warnings
import wave

import datasets
import hypothesis
import numpy
import pytest
import torch
import transformers
from hypothesis import strategies as st
from stacks import WITH_ONLINE_DPO, needs, slow_before_5

pytest.importorskip("trl")

import trl
from any_trainer import SCRATCH, Collator, said, trained, trainer_of
from row_sets import as_a_dataset

import vlfix
from vlfix._lab.families import present
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.plan import Plan, reward_of
from vlfix._lab.steps.trainers import trainer_for
from vlfix._lab.steps.written import WrittenStep, dataset, small_image
from vlfix._seams.trainers.columns import telling_rows
from vlfix._seams.trainers.rows import in_parts
from vlfix._seams.trainers.unseen import ALONE, BESIDE, FURTHER, columns_of_media

ONE, OTHER, CLIP = small_image(0), small_image(4), numpy.zeros((4, 16, 16, 3), "uint8")
ONE.save(_file := io.BytesIO(), "PNG")
PNG = _file.getvalue()
ONE.save(FILE := f"{SCRATCH.name}/no ending", "PNG")
with wave.open(SOUND := f"{SCRATCH.name}/sound", "w") as _sound:
    _sound.setparams((1, 2, 16000, 0, "NONE", ""))
    _sound.writeframes(bytes(800))


@pytest.mark.parametrize(
    ("cells", "role"),
    [
        ({"x": ONE}, ALONE),
        ({"x": [None, ONE]}, ALONE),
        ({"x": FILE}, ALONE),
        ({"x": SOUND}, ALONE),
        ({"x": PNG}, ALONE),
        ({"x": {"bytes": PNG, "path": None}}, ALONE),
        ({"x": base64.b64encode(PNG).decode()}, ALONE),
        ({"x": CLIP}, ALONE),
        ({"video": CLIP.tolist()}, ALONE),
        ({"images": [], "video": "missing"}, ALONE),
        ({"images": [], "image": ONE}, ALONE),
        ({"image": ONE, "audio": [0.0, 0.5]}, ALONE),
        ({"image": ONE, "image_2": OTHER}, FURTHER),
        ({"image": ONE, "image_b": FILE}, FURTHER),
        ({"images": [ONE], "image_0": ONE, "image_1": OTHER}, FURTHER),
        ({"image": ONE, "original": OTHER}, BESIDE),
        ({"image": ONE, "video": "a.mp4"}, BESIDE),
        ({"image_path": "missing.png"}, None),
        ({"photo_url": "https://example.com/a.png"}, None),
        ({"x": __file__}, None),
        ({"video": ""}, None),
        ({"audio": True}, None),
        ({"points": numpy.zeros((9, 9, 3))}, None),
        ({"image": ONE, "file": FILE}, None),
        ({"image": None, "image_path": FILE}, None),
        ({"image": ONE, "truth": OTHER.convert("L")}, None),
        ({"image": ONE, "decoded": ONE.copy()}, None),
        ({"images": [ONE, ONE], "image_1": OTHER, "image_2": OTHER}, None),
        ({"answer": "a\0png", "boxes": [[[1, 2, 3]] * 2] * 9, "blob": b"bytes", "meta": {"a": 1}}, None),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else str(value),
)
def test_the_last_cell_of_each_row(cells, role):
    found = [column.role for column in columns_of_media(cells) if column.name == list(cells)[-1]]
    assert found == [role] * bool(role)


@hypothesis.settings(max_examples=12)
@hypothesis.given(at=st.integers(0, 2499), form=st.sampled_from(["image", "list", "path", "bytes"]))
def test_one_row_with_media_is_found_among_many(at, form):
    empty, filled = {"image": (None, ONE), "list": ([], [ONE]), "path": ("", FILE), "bytes": (None, PNG)}[form]
    feature = {"image": datasets.Image(), "list": [datasets.Image()], "path": datasets.Value("string")}
    features = datasets.Features(number=datasets.Value("int64"), x=feature.get(form, datasets.Value("binary")))
    cells = {"number": range(2500), "x": [filled if row == at else empty for row in range(2500)]}
    assert [row["number"] for row in telling_rows(datasets.Dataset.from_dict(cells, features))] == [at]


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
    "from its keywords": lambda **given: given["target"] and reward_of(**given),
    "through a helper": Judge(),
    "awaited": awaited,
}


@pytest.mark.parametrize("how", [*list(REWARDS)[:3], pytest.param("awaited", marks=needs(trl=">=0.27"))])
def test_a_column_that_a_reward_reads_keeps_stocks_bits(how):
    def gradient():
        with warnings.catch_warnings():
            warnings.simplefilter("error", vlfix.VlfixWarning)
            return WrittenStep("llava", rows_with(target=ONE), reward=REWARDS[how]).run().gradients[0]

    vlfix.apply(skip=["unseen-columns"], strict=True)
    before = gradient()
    vlfix.apply(only=["unseen-columns"], strict=True)
    assert gradient().equal(before)


def test_an_ordinary_run_calls_the_rewards_as_they_are(patched):
    trainer, held = trainer_of("GRPO"), []

    def reward(**given):
        held.append((trainer.reward_funcs[0] is reward, type(given["image"])))
        return [0.0] * len(given["image"])

    trainer.reward_funcs[0] = reward
    assert trained(trainer) and held == [(True, list)]


def test_verify_alone_also_sees_a_reward_read_its_column():
    trainer = WrittenStep("llava", rows_with(target=ONE), is_steered=False, reward=REWARDS["through a helper"]).trainer
    verification = vlfix.verify(trainer)
    assert trainer.train().global_step == 1 and verification["image"].verdict == "not checked"


@slow_before_5
def test_a_subclass_that_brings_the_column_itself(patched):
    class Mapped(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            plain = dataset()
            return super()._generate_and_score_completions([row | plain[row["row"]] for row in inputs])

    assert (
        WrittenStep("llava", rows_with(img=OTHER), shown=dataset(), subclass=lambda _: Mapped).run().loss_error() < 1e-3
    )


@slow_before_5
def test_a_text_model_may_have_any_column(patched):
    model, processor = copy.deepcopy(tiny("llava"))
    processor.tokenizer.chat_template = processor.chat_template
    text_model = transformers.AutoModelForCausalLM.from_config(model.config.text_config)
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_for(Plan("llava", ["-", "-"]), text_model, processor.tokenizer, folder)
        trainer.train_dataset = datasets.Dataset.from_dict({"prompt": ["Hi"] * 2, "img": [ONE] * 2})
        assert trainer.train().global_step == 1


def weights_of(trainer):
    return torch.cat([weight.detach().flatten() for weight in trainer.model.parameters()])


def stop_before_a_change(trainer, steps=0):
    before = weights_of(trainer)
    with pytest.raises(ValueError, match=r"vlfix: .*To go on regardless, skip|vlfix: .*Pass the") as caught:
        trained(trainer)
    assert trainer.state.global_step == steps and (steps or weights_of(trainer).equal(before))
    assert "training_step" not in vars(trainer)
    return str(caught.value)


def stop_of(trainer_name, edit, takes_tokenizer=False, **settings):
    model, processor = copy.deepcopy(tiny("llava"))
    processor.tokenizer.chat_template = processor.chat_template
    plan = Plan("llava", ["s", "s"], trainer_name, is_lora=trainer_name != "Distillation", settings=settings)
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_for(plan, model, processor.tokenizer if takes_tokenizer else processor, folder)
        rows = [{"prompt": in_parts([{"role": "user", "content": "Hi"}]), **edit} for _ in range(2)]
        trainer.train_dataset = datasets.Dataset.from_list(rows)
        return stop_before_a_change(trainer)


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
def test_every_trainer_stops_before_a_weight_changes(patched, trainer):
    assert "`img` holds images" in stop_of(trainer, {"img": ONE})


@needs(trl=WITH_ONLINE_DPO)
def test_online_dpo_knows_no_images_column(patched):
    assert "in a column named `image`" in stop_of("OnlineDPO", {"images": [ONE]})


def test_a_column_that_the_trainer_has_removed(patched):
    assert "`img` holds images" in stop_of("GRPO", {"img": ONE}, remove_unused_columns=True)


def test_a_tokenizer_in_place_of_the_processor(patched):
    prompt = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hi"}]}]
    assert "Pass the model's processor" in stop_of("GRPO", {"image": ONE, "prompt": prompt}, takes_tokenizer=True)


def plain(rows, collator, family="llava", cls=transformers.Trainer, **settings):
    """A trainer that vlfix knows nothing of, which takes its rows in their order."""
    built = trainer_of(
        "plain", family, model=copy.deepcopy(tiny(family)[0]), **{"per_device_train_batch_size": 1} | settings
    )
    trainer = cls(built.model, built.args, collator, rows)
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(rows)
    return trainer


def only_the_ids(rows):
    return dict.fromkeys(("input_ids", "labels"), torch.tensor([row["input_ids"] for row in rows]))


def with_one_picture(at, column="picture", medium=ONE):
    return [{"input_ids": [20, 21, 22], column: medium if row == at else None} for row in range(4)]


@pytest.mark.parametrize(("store", "workers"), [("list", 0), ("stored", 0), ("stored", 2), ("stream", 0)])
def test_a_later_row_stops_its_own_step(patched, store, workers):
    rows = datasets.Dataset.from_list(with_one_picture(2))
    rows = {"list": list(rows), "stored": rows, "stream": rows.to_iterable_dataset()}[store]
    trainer = plain(rows, only_the_ids, max_steps=4, dataloader_num_workers=workers)
    assert "`picture` holds images" in stop_before_a_change(trainer, steps=2)


def test_a_later_row_of_a_removed_column_stops_the_first_step(patched):
    trainer = plain(datasets.Dataset.from_list(with_one_picture(3)), only_the_ids, remove_unused_columns=True)
    assert "`picture` holds images" in stop_before_a_change(trainer)


@pytest.mark.skipif(not present("gemma4"), reason="this release has no Gemma 4")
def test_sound_stops_only_a_model_with_a_tower_for_it(patched):
    rows = with_one_picture(0, "audio", SOUND)
    assert trained(plain(rows, only_the_ids)).state.global_step == 1
    trainer = plain(rows, only_the_ids, "gemma4")
    trainer.model.config.audio_config = None
    assert trained(trainer).state.global_step == 1
    trainer = plain(rows, only_the_ids, "gemma4")
    trainer.model.config.audio_config = transformers.Gemma4AudioConfig()
    assert "`audio` holds audio" in stop_before_a_change(trainer)


def talks(*has_an_image):
    return [
        {"messages": [said("user", "Hi", shown), said("assistant", "Red")], "images": [ONE] * shown}
        for shown in has_an_image
    ]


def without_pixels(batch):
    return {name: value for name, value in batch.items() if "pixel" not in name}


def test_placeholders_without_pixels_stop_a_later_step(patched):
    batches = [Collator(tiny("llava")[1])([row]) for row in talks(1, 0, 1)]
    batches[2] = without_pixels(batches[2])
    trainer = plain([{"number": number} for number in range(3)], lambda rows: batches[rows[0]["number"]], max_steps=3)
    assert "hold image placeholders" in stop_before_a_change(trainer, steps=2)


def embedded(model, inputs, features=None):
    embeddings = model.get_input_embeddings()(inputs["input_ids"])
    if features is not None:
        embeddings = embeddings.where(inputs["input_ids"][..., None] != model.config.image_token_index, features)
    return model(inputs_embeds=embeddings, labels=inputs["labels"]).loss


LOSSES = {
    "its own pixels": lambda model, inputs: model(**inputs).loss,
    "a contrast without them": lambda model, inputs: model(**without_pixels(inputs)).loss - model(**inputs).loss,
    "features from a cache": functools.partial(embedded, features=torch.tensor(0.5)),
}


def with_the_loss(loss):
    return type("Own", (transformers.Trainer,), {"compute_loss": lambda _, model, inputs, **__: loss(model, inputs)})


@pytest.mark.parametrize("loss", LOSSES)
def test_a_right_run_whose_first_row_is_text_keeps_its_bits(loss):
    def weights():
        trainer = plain(talks(0, 1, 0), Collator(tiny("llava")[1]), cls=with_the_loss(LOSSES[loss]), max_steps=3)
        return weights_of(trained(trainer))

    stock = weights()
    vlfix.apply(only=["unseen-columns"], strict=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", vlfix.VlfixWarning)
        assert weights().equal(stock)


def test_embeddings_of_the_ids_alone_are_blind(patched):
    trainer = plain(talks(1), Collator(tiny("llava")[1]), cls=with_the_loss(embedded))
    assert "`images` holds images" in stop_before_a_change(trainer)


def test_a_step_with_pixels_gets_no_read_on_the_host():
    class Reads(torch.utils._python_dispatch.TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, _, args=(), kwargs=None):
            self.count += function is torch.ops.aten._local_scalar_dense.default
            return function(*args, **kwargs or {})

    def count():
        trainer = plain(talks(1, 1), Collator(tiny("llava")[1]), max_steps=2, gradient_checkpointing=False)
        with Reads() as reads:
            trained(trainer)
        return reads.count

    stock = count()
    vlfix.apply(only=["unseen-columns"], strict=True)
    assert count() == stock > 0


@pytest.mark.parametrize(
    ("cells", "count"), [(["shop/1.jpg"] * 4, 1), (["https://example.com/?id=1"] * 4, 1), (["a.png", "a.py"] * 2, 0)]
)
def test_a_column_of_names_gets_one_warning(patched, recwarn, cells, count):
    rows = datasets.Dataset.from_dict({"input_ids": [[20, 21]] * 4, "source": cells})
    assert trained(plain(rows, only_the_ids, max_steps=3)).state.global_step == 3
    assert sum("`source` is an address" in str(each.message) for each in recwarn) == count


@needs(trl=">=1.21")
@pytest.mark.parametrize(("name", "source"), [("ORPO", "column"), ("Reward", "column"), ("CPO", "inline")])
def test_trainers_that_vlfix_does_not_know(patched, tmp_path, name, source):
    model, processor = copy.deepcopy(tiny("gemma3"))
    processor.tokenizer.chat_template = processor.chat_template
    home = trl if name == "Reward" else importlib.import_module(f"trl.experimental.{name.lower()}")
    model = transformers.Gemma3ForSequenceClassification(model.config) if name == "Reward" else model
    model.config.pad_token_id = processor.tokenizer.pad_token_id
    row = {"prompt": [said("user", "Hi")], "chosen": [said("assistant", "Red")], "rejected": [said("assistant", "No")]}
    if source == "inline":
        row["prompt"][0]["content"].insert(0, {"type": "image", "image": FILE})
    rows = datasets.Dataset.from_list([row | ({"images": [ONE]} if source == "column" else {})] * 2)
    options = getattr(home, f"{name}Config")(str(tmp_path), report_to="none", use_cpu=True, bf16=False, max_steps=1)
    if name == "Reward":
        model.score, model.config.num_labels = torch.nn.Linear(model.score.in_features, 1, bias=False), 1
    trainer = getattr(home, f"{name}Trainer")(
        model=model, args=options, train_dataset=rows, processing_class=processor.tokenizer
    )
    assert f"{name}Trainer never shows" in stop_before_a_change(trainer)
    report = vlfix.status(trainer)
    assert (report["offline-media"].state, report["unseen-columns"].state) == ("unknown", "applied")


@needs(trl=">=1.21")
def test_a_reward_model_that_gets_only_the_text(patched):
    model, processor = copy.deepcopy(tiny("gemma3"))
    processor.tokenizer.chat_template = processor.chat_template
    config = copy.deepcopy(model.config)
    config.num_labels, config.pad_token_id = 1, processor.tokenizer.pad_token_id
    trainer = trainer_of("GRPO", "gemma3", model=model)
    trainer.reward_funcs[0] = transformers.Gemma3ForSequenceClassification(config)
    trainer.reward_processing_classes[0] = processor.tokenizer
    assert "the reward model, a Gemma3ForSequenceClassification" in stop_before_a_change(trainer)


def stop_of_this_rank(_rank):
    return stop_before_a_change(
        plain(with_one_picture(3), only_the_ids, max_steps=2, ddp_find_unused_parameters=True), 1
    )


def test_one_ranks_row_stops_both(patched):
    assert all("`picture` holds images" in message for message in on_two_ranks(stop_of_this_rank))


@needs(trl=">=0.20")
def test_a_further_image_stops_trls_own_trainer_and_warns_a_subclass(patched):
    trainer = trainer_of("GRPO")
    trainer.train_dataset = trainer.train_dataset.map(lambda _: {"image_2": OTHER})
    assert "`image_2` holds images" in stop_before_a_change(trainer)

    class Own(trl.GRPOTrainer):
        def _prepare_inputs(self, inputs):
            return super()._prepare_inputs(inputs)

    trainer.__class__ = Own
    with pytest.warns(vlfix.VlfixWarning, match="`image_2` holds images"):
        assert trained(trainer).state.global_step == 1
