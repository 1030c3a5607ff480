"""The `labels` and `loss` checks, in a plain `Trainer` and on one batch."""

import warnings

import pytest
import torch
import transformers
from stacks import needs

import vlfix
from vlfix._lab import families
from vlfix._lab.families.parts import IMAGE, PAD
from vlfix._lab.models import build
from vlfix._lab.samples import ImageGrid, sample
from vlfix.patches.labels.model_loss_probe import _LABELS, _PIXELS, encoder_decoder


def checks_of(model, batches, folder, tokenizer=None):
    settings = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "remove_unused_columns": False}
    sizes = {"max_steps": 1, "per_device_train_batch_size": 1, "gradient_accumulation_steps": len(batches)}
    arguments = transformers.TrainingArguments(folder, **settings, **sizes)
    trainer = transformers.Trainer(model, arguments, lambda rows: dict(batches[rows[0]]), list(range(len(batches))))
    trainer.processing_class = tokenizer
    trainer.model_accepts_loss_kwargs &= not model.config.is_encoder_decoder  # 4.48 would hand them to the encoder
    verification = vlfix.verify(trainer, on_failure="warn")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer.train()
    return verification


def batch_with(trained):
    """One row: two words, an image, three words and two pads."""
    inputs = dict(sample("qwen2_vl", [2, ImageGrid(), 3]).inputs)
    for name in [name for name in inputs if name.endswith(("ids", "mask"))]:
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, 2), value=PAD)
    ids = inputs["input_ids"]
    kept = {"answer": (ids > 15) & (torch.arange(ids.shape[1]) > 2), "placeholders": ids != PAD}
    kept |= {"padding": ids != IMAGE, "nothing": ids < 0}
    return inputs | {"labels": ids.masked_fill(~kept[trained], -100)}


@pytest.mark.parametrize(
    ("trained", "verdict", "words"),
    [
        (["answer"], "passed", "The first row trains"),
        (["answer", "nothing"], "passed", ""),
        (["placeholders"], "warning", "placeholders for media"),
        (["answer", "padding"], "failed", "2 tokens of padding"),
        (["nothing", "nothing"], "failed", "learns nothing"),
    ],
)
def test_labels(patched, tmp_path, trained, verdict, words):
    check = checks_of(build("qwen2_vl"), list(map(batch_with, trained)), tmp_path)["labels"]
    assert check.verdict == verdict and words in check.detail


def test_the_trained_text_is_printed(patched, tmp_path, capsys):
    batch, tokenizer = batch_with("answer"), families.processor("llava").tokenizer
    assert checks_of(build("qwen2_vl"), [batch], tmp_path, tokenizer)["loss"].verdict == "passed"
    assert repr(tokenizer.decode(batch["input_ids"][0, -5:-2])) in capsys.readouterr().err


def with_a_loss(model, loss_of):
    def replace(_, __, keywords, output):
        if "labels" in keywords:
            output.loss = loss_of(output, keywords["labels"])

    model.register_forward_hook(replace, with_kwargs=True)
    return model


def cross_entropy(logits, labels):
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def test_padding_that_the_model_leaves_out_passes(patched, tmp_path):
    def without_padding(output, labels):
        return cross_entropy(output.logits[:, :-3], labels[:, 1:-2])

    checks = checks_of(with_a_loss(build("qwen2_vl"), without_padding), [batch_with("padding")], tmp_path)
    assert checks["labels"].verdict == checks["loss"].verdict == "passed"


@pytest.mark.parametrize(
    "loss_of", [lambda output, labels: cross_entropy(output.logits, labels), lambda output, _: output.loss * 1.5]
)
def test_another_loss_fails(patched, tmp_path, loss_of):
    assert (
        checks_of(with_a_loss(build("qwen2_vl"), loss_of), [batch_with("answer")], tmp_path)["loss"].verdict == "failed"
    )


@pytest.mark.parametrize("way", ["trainer", "batch"])
@pytest.mark.parametrize("fault", [None, "shifted", "padding"])
def test_an_encoder_decoder(patched, tmp_path, way, fault):
    model, labels = encoder_decoder(), _LABELS.clone()
    labels[0, -1] = PAD if fault == "padding" else -100
    if fault == "shifted":
        with_a_loss(model, lambda output, labels: cross_entropy(output.logits[:, :-1], labels[:, 1:]))
    batch = {"pixel_values": _PIXELS, "labels": labels}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        checks = (
            checks_of(model, [batch], tmp_path) if way == "trainer" else vlfix.verify(model, batch, on_failure="warn")
        )
    failed = [check.name for check in checks.checks if check.verdict == "failed"]
    assert failed == {None: [], "shifted": ["loss"], "padding": ["labels"]}[fault]
    assert fault or checks["labels"].verdict == checks["loss"].verdict == "passed"


@needs(transformers=">=5.5")
def test_a_right_run_with_sound_passes(patched, tmp_path):
    from vlfix._lab.sounds import listener, noise_sound

    model, processor = listener()
    texts, sounds = [processor.audio_token + words for words in ("Hi", "Hello")], [noise_sound(0), noise_sound(1, 8000)]
    padded = {"audio_kwargs": {"truncation": False, "padding": True}, "text_kwargs": {"padding": True}}
    batch = dict(processor(text=texts, audio=sounds, return_tensors="pt", **padded))
    batch["labels"] = batch["input_ids"].masked_fill(batch["input_ids"] > 255, -100)
    checks = checks_of(model, [batch], tmp_path)
    assert {checks[name].verdict for name in ("alone", "image", "gradients", "attention", "labels", "loss")} == {
        "passed"
    }
