"""Trainers of each kind that people use, on a tiny model and real images, for `verify` to watch."""

import contextlib
import copy
import io
import tempfile
import warnings

import datasets
import torch
import transformers
import trl

import vlfix
from vlfix._lab.case import forget_the_last_precision
from vlfix._lab.shrinking import randomise, tiny
from vlfix._lab.steps.plan import adapters, noise_image

QUESTIONS = ("Hi", "What is in it?", "Count them", "Say all that you see here")
ANSWERS = ("It is red and round", "A cat", "There are two of them", "No")
SIZES = ((64, 64), (128, 64), (64, 128), (64, 64))
SCRATCH = tempfile.TemporaryDirectory()


def said(role, text, images=0):
    return {"role": role, "content": [*[{"type": "image", "text": None}] * images, {"type": "text", "text": text}]}


def rows(kind, sizes=SIZES):
    made = []
    for number, size in enumerate(sizes):
        images = [noise_image(number, size)] if size else []
        question, answer = said("user", QUESTIONS[number], len(images)), said("assistant", ANSWERS[number])
        if kind in ("GRPO", "fork"):
            made.append({"prompt": [{"role": "user", "content": QUESTIONS[number]}], "image": images[0]})
        elif kind == "DPO":
            other = said("assistant", ANSWERS[number - 1])
            made.append({"prompt": [question], "chosen": [answer], "rejected": [other], "images": images})
        elif kind == "KTO":
            made.append({"prompt": [question], "completion": [answer], "label": number % 2 == 0, "images": images})
        else:
            made.append({"messages": [question, answer], "images": images})
    return datasets.Dataset.from_list(made)


def encoded(processor, talks, images, side, **options):
    texts = [processor.apply_chat_template(talk, tokenize=False, **options) for talk in talks]
    images = [own for own in images if own] or None
    processor.tokenizer.padding_side = side
    return dict(processor(text=texts, images=images, padding=True, add_special_tokens=False, return_tensors="pt"))


class Collator:
    def __init__(self, processor, side="right"):
        self.processor, self.side = processor, side

    def __call__(self, examples):
        talks, images = ([example[name] for example in examples] for name in ("messages", "images"))
        batch = encoded(self.processor, talks, images, self.side)
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        # Gemma 3's processor calls the marker that opens an image its image token.
        markers = [getattr(each, "image_token_id", -1) for each in (self.processor, self.processor.tokenizer)]
        return batch | {"labels": labels.masked_fill(torch.isin(labels, torch.tensor(markers)), -100)}


def packed(processor, examples):
    """One row that holds every example, with each one's own positions."""
    parts = [Collator(processor)([example]) for example in examples]
    along = [name for name, value in parts[0].items() if value.shape == parts[0]["input_ids"].shape]
    batch = {name: torch.cat([part[name] for part in parts], int(name in along)) for name in parts[0]}
    positions = torch.cat([torch.arange(part["input_ids"].shape[1]) for part in parts])[None]
    batch["labels"] = batch["labels"].masked_fill(positions == 0, -100)
    del batch["attention_mask"]
    return batch | {"position_ids": positions, "use_cache": False}


class Fork(transformers.Trainer):
    """It samples inside `compute_loss`, as the trainers of the founding reports do."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        talks = [[said("user", row["prompt"][0]["content"], 1)] for row in inputs]
        batch = encoded(
            self.processing_class, talks, [[row["image"]] for row in inputs], "left", add_generation_prompt=True
        )
        whole = self.model.generate(**batch, do_sample=True, max_new_tokens=6, min_new_tokens=6, **WORDS_ONLY)
        for name, value in batch.items():
            if name.endswith(("attention_mask", "token_type_ids")) and "pixel" not in name:
                batch[name] = torch.nn.functional.pad(value, (0, 6), value=int(name == "attention_mask"))
        logps = model(**batch | {"input_ids": whole}, use_cache=False).logits[:, -7:-1].log_softmax(-1)
        return logps.gather(2, whole[:, -6:, None]).mean()


WORDS_ONLY = {"suppress_tokens": [0, *range(256, 400)]}


def trainer_of(kind, family="llava", *, is_lora=False, edit=None, sizes=SIZES, side="right", model=None, **settings):
    """`edit` gets the collator, and returns the one to use."""
    built, processor = tiny(family)
    model, processor = model or built, copy.deepcopy(processor)
    options = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    options |= {"use_cpu": True, "bf16": False, "max_steps": 1, "learning_rate": 0.01, "remove_unused_columns": False}
    options |= {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}}
    options |= {"per_device_train_batch_size": 8 if kind == "GRPO" else 4, "output_dir": SCRATCH.name} | settings
    forget_the_last_precision()
    given = {"train_dataset": rows(kind, sizes), "processing_class": processor}
    if kind in ("plain", "fork"):
        if is_lora:
            import peft

            model = peft.get_peft_model(model, adapters(model))
        collator = Collator(processor, side) if kind == "plain" else list
        cls = Fork if kind == "fork" else transformers.Trainer
        trainer = cls(model, transformers.TrainingArguments(**options), collator, **given)
    else:
        config = getattr(trl, f"{kind}Config")
        own = {"max_length": None, "max_prompt_length": None, "num_generations": 2, "max_completion_length": 6}
        own |= {"generation_kwargs": WORDS_ONLY, "beta": 0.0 if kind == "GRPO" else 0.1}
        options = {name: value for name, value in own.items() if name in config.__dataclass_fields__} | options
        given |= {"peft_config": adapters(model)} if is_lora or kind in ("DPO", "KTO") else {}
        given |= (
            {"reward_funcs": lambda completion_ids, **_: [ids[0] % 7 for ids in completion_ids]}
            if kind == "GRPO"
            else {}
        )
        trainer = getattr(trl, f"{kind}Trainer")(model=model, args=config(**options), **given)
    randomise(trainer.model, only="lora_")
    if edit:
        trainer.data_collator = edit(trainer.data_collator)
    return trainer


def trained(trainer):
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train()
    return trainer


def verified(trainer):
    """Returns the checks of a run that only warns."""
    verification = vlfix.verify(trainer, on_failure="warn")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", vlfix.VlfixWarning)
        trained(trainer)
    return verification


def with_verdict(verification, verdict):
    return {check.name for check in verification.checks if check.verdict == verdict}
