"""`preview` and `scan` show what the model then gets, name each bad row, and leave the run as it was."""

import html.parser
import io
import os
import random

import pytest

pytest.importorskip("trl")

import datasets
import numpy
import torch
from any_trainer import ANSWERS, QUESTIONS, SIZES, Collator, rows, said, trained, trainer_of
from PIL import Image
from stacks import has, needs

import vlfix
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.plan import noise_image

pytestmark = [pytest.mark.usefixtures("patched"), needs(trl=">=0.20")]
KINDS = ["GRPO", "plain", *["SFT", "DPO"] * has(trl=">=0.29"), *["KTO"] * has(trl=">=1.8")]


def causes(found):
    return {problem.row: problem.cause for problem in found.problems}


def with_rows(trainer, changed):
    """The trainer, with these cells in place of its rows' own."""
    stored = [trainer.train_dataset[number] | changed.get(number, {}) for number in range(len(trainer.train_dataset))]
    trainer.train_dataset = stored
    return trainer


@pytest.mark.parametrize("kind", KINDS)
def test_the_rows_are_those_that_the_model_then_gets(kind):
    trainer, lengths = trainer_of(kind, "qwen2_5_vl", max_steps=1), set()
    trainer.model.config.vocab_size = trainer.model.config.get_text_config().vocab_size  # as in a released config
    shown, processor = vlfix.preview(trainer), trainer.processing_class
    for row, question, answer, size in zip(shown.rows, QUESTIONS, ANSWERS, SIZES, strict=True):
        grid = processor.image_processor([noise_image(0, size)])["image_grid_thw"][0].tolist()
        patch, (image,) = processor.image_processor.patch_size, row.media
        assert (image.size, image.processed_size) == (size, (grid[2] * patch, grid[1] * patch))
        assert image.tokens == grid[1] * grid[2] // 4 and f"{processor.image_token}×{image.tokens}" in row.text
        assert question in row.text and not row.problem
        assert row.trained_text == "" if kind == "GRPO" else answer[1:] in row.trained_text
        assert (question in row.trained_text) is (kind in ("plain", "SFT"))

    def note(_, __, inputs):
        if inputs.get("pixel_values") is not None and inputs["attention_mask"].ndim == 2:
            lengths.update(inputs["attention_mask"].sum(1).tolist())

    backbone = next(part for part in trainer.model.modules() if "visual" in part._modules)
    backbone.register_forward_pre_hook(note, with_kwargs=True)
    trained(trainer)
    assert {row.tokens + (6 if kind == "GRPO" else 0) for row in shown.rows} <= lengths


@pytest.mark.parametrize("kind", ["GRPO", "plain"])
def test_a_run_after_them_keeps_its_bits(kind):
    def weights(looks):
        trainer = trainer_of(kind, max_steps=2, per_device_train_batch_size=2)
        collate, calls = trainer.data_collator, []

        def drawing(examples):
            calls.append((random.random(), numpy.random.rand(), float(torch.rand(()))))
            return collate(examples)

        trainer.data_collator = drawing
        before = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        assert not looks or (vlfix.preview(trainer).rows and vlfix.scan(trainer).rows == 4)
        assert before == (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
        return calls, torch.nn.utils.parameters_to_vector(trained(trainer).model.parameters()).tolist()

    assert weights(True) == weights(False)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind in ("GRPO", "SFT")])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_missing_and_a_broken_file_are_named(kind, is_streamed, tmp_path):
    paths = [str(tmp_path / f"{number}.png") for number in range(4)]
    for number in (0, 2, 3):
        noise_image(number, (64 + number, 64)).save(paths[number])
    os.truncate(paths[2], 200)
    trainer, column = trainer_of(kind), "image" if kind == "GRPO" else "images"
    stored = trainer.train_dataset.remove_columns(column).add_column("image", paths)
    stored = stored.cast_column("image", datasets.Image())
    trainer.train_dataset = stored.to_iterable_dataset() if is_streamed else stored
    found = vlfix.scan(trainer, limit=10)
    assert found.rows == 4 and causes(found).keys() == {1, 2}
    assert "1.png" in causes(found)[1] and "truncated" in causes(found)[2]
    assert (found.widths.at(0), found.widths.at(1), found.longest[0][0]) == (64, 67, 3)


def test_placeholders_that_do_not_pair_up_and_a_row_with_nothing_to_learn():
    def masking_the_last_row(collate):
        def collator(examples):
            batch = collate(examples)
            return batch | {"labels": torch.full_like(batch["labels"], -100)} if examples[0].get("masked") else batch

        return collator

    def talk(images):
        return {"messages": [said("user", "Hi", images), said("assistant", "No")]}

    trainer = trainer_of("plain", edit=masking_the_last_row)
    found = causes(vlfix.scan(with_rows(trainer, {0: talk(2), 1: talk(0), 2: {"images": []}, 3: {"masked": True}})))
    assert all("placeholder" in found[number] for number in range(3)) and "nothing to learn" in found[3]
    assert "2 of <image_token>, for 1 image" in found[0]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind in ("plain", "SFT")])
def test_a_cut_into_media(kind):
    whole = vlfix.preview(trainer := trainer_of(kind, "qwen2_5_vl")).rows
    limit = len(trainer.processing_class.tokenizer.encode(whole[0].sequences[0][0].text)) + whole[0].media[0].tokens + 1

    def cutting(collate):
        def collator(examples):
            batch = collate(examples)
            return batch | {name: batch[name][:, :limit] for name in ("input_ids", "attention_mask", "labels")}

        return collator

    options = {"edit": cutting} if kind == "plain" else {"max_length": limit}
    found = causes(vlfix.scan(trainer_of(kind, "qwen2_5_vl", **options)))
    assert found.keys() == {row.number for row in whole if row.media[0].tokens > whole[0].media[0].tokens + 1} != set()
    assert all("max_length" in cause for cause in found.values())


def test_a_row_that_ends_its_process_is_named_and_the_rest_are_read():
    def crashing(collate):
        return lambda examples: os._exit(1) if examples[0]["images"][0].size == SIZES[1] else collate(examples)

    found = vlfix.scan(trainer_of("plain", edit=crashing), processes=2)
    assert found.rows == 4 and list(causes(found)) == [1] and found.tokens.counts.total() == 3


def test_a_dataset_keeps_its_place_in_an_open_file(tmp_path):
    class Lines(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (rows("plain")[int(line)] for line in self.file)

    (tmp_path / "rows").write_text("0\n1\n")
    trainer = trainer_of("plain")
    trainer.train_dataset = Lines()
    with open(tmp_path / "rows") as trainer.train_dataset.file:
        with pytest.raises(ValueError, match="limit"):
            vlfix.scan(trainer)
        assert vlfix.scan(trainer, limit=5).rows == len(list(trainer.train_dataset)) == 2


def test_a_rows_text_stays_text(tmp_path, capsys):
    words, tags, texts = '</pre><script>alert(1)</script><img src=x onerror="a"> &amp; \x1b[2J', [], []
    trainer = with_rows(trainer_of("plain"), {3: {"messages": [said("user", words, 1), said("assistant", "No")]}})
    shown = vlfix.preview(trainer, rows=[3])
    shown.save(tmp_path / "page.html")
    parser = html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = (lambda *tag: tags.append(tag)), texts.append
    parser.feed((tmp_path / "page.html").read_text("utf-8"))
    assert words in shown.rows[0].text and words.replace("\x1b", r"\x1b") in "".join(texts)
    (image,) = [dict(attributes) for tag, attributes in tags if tag in ("img", "script", "link")]
    assert image["src"].startswith("data:image/jpeg;base64,")
    assert "Row 3" in (printed := capsys.readouterr().out) and "\x1b" not in printed


def test_they_say_what_they_could_not_see():
    shown = vlfix.preview(trainer_of("fork"))
    assert [row.text for row in shown.rows] == [""] * 4 and "gives no `input_ids`" in str(shown)
    trainer = trainer_of("plain")
    trainer.processing_class, collate = None, Collator(trainer.processing_class)
    trainer.data_collator = lambda examples: collate(examples)
    assert ANSWERS[0] in vlfix.preview(trainer, 1).rows[0].trained_text
    assert "after the first 2" in str(vlfix.scan(trainer, limit=2))
    with pytest.raises(ValueError, match="no row 4"):
        vlfix.preview(trainer, [4])
    with pytest.raises(TypeError, match=r"transformers\.Trainer"):
        vlfix.scan(trainer.model)


def test_a_model_inside_a_module_of_ones_own():
    class Wrapper(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, **inputs):
            return self.inner(**inputs)

    trainer = trainer_of("plain", model=Wrapper(tiny("llava")[0]), gradient_checkpointing=False)
    assert vlfix.preview(trainer, 1).rows[0].media[0].tokens and trained(trainer).state.global_step == 1


def _looks_on_the_first_rank(rank):
    trainer = trainer_of("GRPO", per_device_train_batch_size=2)
    found = vlfix.scan(trainer) if rank == 0 else None
    # No backward pass: a forked rank cannot take one once its parent has started autograd's threads.
    return trainer.accelerator.gather(torch.tensor([rank])).tolist(), found and (found.rows, found.problems)


def test_one_rank_may_look_alone():
    assert on_two_ranks(_looks_on_the_first_rank) == [([0, 1], (4, [])), ([0, 1], None)]


def test_load_image_gives_what_training_gives(tmp_path):
    ink = Image.new("RGBA", (64, 64))
    ink.paste((0, 0, 0, 255), (0, 0, 32, 64))
    ink.save(path := tmp_path / "ink.png")
    right = Image.new("RGB", ink.size, "white")
    right.paste((0, 0, 0), (0, 0, 32, 64))
    for source in (ink, path, str(path), path.read_bytes(), {"bytes": path.read_bytes(), "path": None}):
        assert vlfix.load_image(source).tobytes() == right.tobytes()
    (row,) = vlfix.preview(with_rows(trainer_of("GRPO"), {0: {"image": ink}}), 1).rows
    assert min(Image.open(io.BytesIO(row.media[0].thumbnails[0])).getpixel((60, 30))) > 250
    with pytest.raises(ValueError, match=r"nowhere\.png"):
        vlfix.load_image("nowhere.png")
