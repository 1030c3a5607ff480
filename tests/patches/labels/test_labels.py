"""Which tokens are trained, and the loss of them."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from stacks import needs

import vlfix
from vlfix._lab.case import gap
from vlfix._lab.families.parts import BOS
from vlfix._lab.models import build
from vlfix._lab.samples import ImageGrid, sample
from vlfix._lab.shrinking import architectures, tiny
from vlfix._lab.steps.answers import ANSWERS, conversation, mask_error, right_mask, with_answers
from vlfix._lab.steps.plan import noise_image
from vlfix.patches.labels.model_loss_probe import _LABELS, _PIXELS, encoder_decoder

ASKED = dict.fromkeys(("tokenize", "return_dict", "return_assistant_tokens_mask"), True)


@needs(transformers=">=4.53")
@pytest.mark.parametrize("family", ["idefics2", "mllama", "lfm2_vl", "qwen3_vl", "mistral3", "gemma4"])
def test_the_mask_marks_the_answers(patched, family):
    if family not in architectures():
        pytest.skip("this release lacks the family")
    assert mask_error(family) == 0


@needs(transformers=">=4.53")
@settings(max_examples=25)
@given(
    turns=st.lists(st.tuples(st.integers(0, 2), st.text("A:1 \n", min_size=1, max_size=4)), min_size=1, max_size=3),
    side=st.sampled_from(["left", "right"]),
    spare=st.none() | st.integers(0, 3),
)
def test_the_mask_in_any_layout(turns, side, spare):
    vlfix.apply(only=["assistant-mask"], strict=True)
    processor, talk = with_answers(copy.deepcopy(tiny("gemma3")[1])), []
    processor.tokenizer.padding_side = side
    for images, answer in turns:
        words = {"type": "text", "text": answer}
        shown = [{"type": "image", "image": noise_image(0, (64, 64))}] * max(images, not talk)
        asked = {"type": "text", "text": f"Q{answer}"}  # the reference would take a leading "A:" for the template's
        talk += [{"role": "user", "content": [*shown, asked]}, {"role": "assistant", "content": [words]}]
    talks = [talk, conversation(1)]
    longest = len(processor.apply_chat_template(talks, padding=True, **ASKED)["input_ids"][0])
    cut = {} if spare is None else {"truncation": True, "max_length": longest - spare}
    output = processor.apply_chat_template(talks, padding=True, return_tensors="pt", **ASKED, **cut)
    assert output["assistant_masks"].tolist() == [right_mask(processor, ids) for ids in output["input_ids"].tolist()]


@needs(transformers=">=4.54")
def test_a_mask_without_media_keeps_its_bits():
    talk = [{"role": role, "content": [{"type": "text", "text": "Hi"}]} for role in ("user", "assistant")]
    processor = with_answers(tiny("llava")[1])
    stock = processor.apply_chat_template(talk, **ASKED)
    vlfix.apply(strict=True)
    found = processor.apply_chat_template(talk, **ASKED)
    assert (
        all(found[name] == stock[name] for name in ("input_ids", "assistant_masks"))
        and 1 in found["assistant_masks"][0]
    )


def first_batch(folder, rows, family="gemma3", collator=None, **settings):
    import datasets
    import trl

    model, processor = tiny(family)
    arguments = trl.SFTConfig(folder, use_cpu=True, bf16=False, report_to="none", max_length=None, **settings)
    processor = with_answers(processor)
    collator = collator and collator(processor)
    trainer = trl.SFTTrainer(model, arguments, collator, datasets.Dataset.from_list(rows), processing_class=processor)
    assert trainer.args.assistant_only_loss is settings.get("assistant_only_loss", False)
    return trainer.data_collator([dict(row) for row in rows]), processor, model.config


def rows_with_an_images_column():
    talks = list(map(conversation, range(len(ANSWERS))))
    images = [[part.pop("image") for turn in talk for part in turn["content"] if "image" in part] for talk in talks]
    return [{"messages": talk, "images": own} for talk, own in zip(talks, images, strict=True)]


@needs(trl=">=0.22")
@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl"])
def test_assistant_only_loss_in_several_turns(patched, tmp_path, family):
    batch, processor, _ = first_batch(tmp_path, rows_with_an_images_column(), family, assistant_only_loss=True)
    right = torch.tensor([right_mask(processor, ids) for ids in batch["input_ids"].tolist()])
    assert batch["labels"].equal(batch["input_ids"].masked_fill(right == 0, -100))


@needs(trl=">=0.22")
def test_only_the_placeholders_lose_their_labels(patched, tmp_path):
    batch, _, config = first_batch(tmp_path, rows_with_an_images_column())
    is_left_out = (batch["input_ids"] == config.image_token_id) | (batch["attention_mask"] == 0)
    assert batch["labels"].equal(batch["input_ids"].masked_fill(is_left_out, -100))


@needs(trl=">=0.22")
def test_labels_that_a_collator_makes_itself_stay(patched, tmp_path):
    from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

    class Own(DataCollatorForVisionLanguageModeling):
        def _collate_language_modeling(self, examples):
            return {"labels": torch.tensor([[self.processor.image_token_id]])}

    batch, processor, _ = first_batch(tmp_path, rows_with_an_images_column(), collator=Own)
    assert batch["labels"].item() == processor.image_token_id


@needs(trl=">=0.22")
@pytest.mark.parametrize("given", ["processor", "tokenizer"])
@pytest.mark.parametrize("start", ["", "<s>"])
def test_a_rollout_on_templated_text_has_one_bos(patched, tmp_path, given, start):
    import datasets
    import trl

    from vlfix._lab import families

    processor, model, seen = families.processor("gemma3"), build("gemma3"), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    settings = {"use_cpu": True, "bf16": False, "report_to": "none", "max_steps": 1, "save_strategy": "no"}
    arguments = trl.GRPOConfig(
        tmp_path, per_device_train_batch_size=2, num_generations=2, max_completion_length=1, **settings
    )
    rows = datasets.Dataset.from_dict({"prompt": [start + "Hello"]})
    given = processor if given == "processor" else processor.tokenizer
    trl.GRPOTrainer(model, lambda prompts, **_: [0.0] * len(prompts), arguments, rows, processing_class=given).train()
    counts = {int((ids[0, :3] == BOS).sum()) for ids in seen}
    assert counts == {1} or (counts == {0} and not start)  # some releases add no special token at all


@pytest.mark.parametrize("ids", ["moved", "unmoved"])
def test_an_encoder_decoder_with_the_callers_own_ids(ids):
    model = encoder_decoder()
    inputs = {"pixel_values": _PIXELS, "labels": _LABELS}
    inputs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(_LABELS) if ids == "moved" else _LABELS
    stock = model(**inputs)
    vlfix.apply(only=["model-loss"], strict=True)
    right = torch.nn.functional.cross_entropy(stock.logits.flatten(0, 1), _LABELS.flatten())
    found = model(**inputs).loss
    assert gap(found, right) < 1e-5 if ids == "moved" else found.equal(stock.loss)


def test_a_decoders_loss_keeps_its_bits():
    model, inputs = build("llava"), sample("llava", [2, ImageGrid(), 3]).inputs
    stock = model(**inputs, labels=inputs["input_ids"]).loss
    vlfix.apply(only=["model-loss"], strict=True)
    assert model(**inputs, labels=inputs["input_ids"]).loss.equal(stock) and not vlfix.status()["model-loss"].acted
