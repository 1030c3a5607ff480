"""Training runs that stock gets right."""

import copy
import random
import tempfile

import pytest

pytest.importorskip("trl")

import datasets
from architectures import llama
from side_by_side import assert_unharmed
from stacks import needs
from trl import DPOConfig, DPOTrainer, GRPOTrainer, SFTConfig, SFTTrainer

from vlfix._lab.families import processor
from vlfix._lab.models import build
from vlfix._lab.steps.plan import adapters
from vlfix._lab.steps.written import arguments, dataset

TEXTS = ["Why?", "Tell me more.", "And this?", "Name one thing."]
WORDS_ONLY = {"generation_kwargs": {"suppress_tokens": list(range(3, 16))}}


def reward(completion_ids, **_):
    return [float(sum(ids) % 5) for ids in completion_ids]


def weights_after(trainer):
    trainer.train()
    return trainer.model.state_dict()


@pytest.mark.parametrize("with_lora", [False, True])
@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_text_only(kind, with_lora):
    def program():
        model = llama()
        parts = {"processing_class": processor("llava").tokenizer}
        parts["peft_config"] = adapters(model, in_the_tower=False) if with_lora else None
        own = {
            "max_steps": 2,
            "learning_rate": 1e-2,
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 2,
        }
        own["gradient_checkpointing"] = kind != "GRPO"  # which stock rollouts get wrong
        data = lambda **columns: {"train_dataset": datasets.Dataset.from_dict(columns)}  # noqa: E731
        if kind == "GRPO":
            return weights_after(GRPOTrainer(model, reward, arguments(**own), **data(prompt=TEXTS), **parts))
        own |= {"report_to": "none", "save_strategy": "no", "use_cpu": True, "bf16": False, "disable_tqdm": True}
        with tempfile.TemporaryDirectory() as folder:
            if kind == "SFT":
                return weights_after(SFTTrainer(model, args=SFTConfig(folder, **own), **data(text=TEXTS), **parts))
            parts |= data(prompt=TEXTS, chosen=TEXTS[::-1], rejected=["No."] * 4)
            reference = None if with_lora else copy.deepcopy(model)
            return weights_after(DPOTrainer(model, reference, args=DPOConfig(folder, **own), **parts))

    assert_unharmed(program)


def vision_trainer(cls=GRPOTrainer, data=None, reward=reward, family="llava", **own):
    parts = {"train_dataset": dataset() if data is None else data, "processing_class": processor(family)}
    return cls(build(family), reward, arguments(**{"learning_rate": 1e-2} | WORDS_ONLY | own), **parts)


def test_a_subclass_that_calls_by_keyword():
    class ByKeyword(GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            return super()._generate_and_score_completions(inputs=inputs)

        def _get_per_token_logps_and_entropies(self, model, input_ids, attention_mask, logits_to_keep, *rest, **own):
            own |= {"input_ids": input_ids, "attention_mask": attention_mask, "logits_to_keep": logits_to_keep}
            own |= dict(zip(["batch_size"], rest, strict=False))
            return super()._get_per_token_logps_and_entropies(model=model, **own)

    assert_unharmed(lambda: weights_after(vision_trainer(ByKeyword)))


def test_a_reward_function_sees_the_real_objects():
    def program():
        seen = []

        def looking(completion_ids, **_):
            settings = (trainer.generation_config, trainer.model.generation_config)
            seen.append([trainer.processing_class is own, *(each.to_diff_dict() for each in settings)])
            seen.append(trainer.processing_class(text=TEXTS, padding=True)["input_ids"])
            return reward(completion_ids)

        trainer = vision_trainer(reward=looking, generation_kwargs={"bad_words_ids": [[3], [4]]})
        own = trainer.processing_class
        own.tokenizer.padding_side = "right"
        trainer.train()
        return seen

    assert_unharmed(program)


@needs(trl=">=0.24,<0.29 or >=1.20")  # between them, stock crashes
def test_a_reward_function_gets_an_imageless_batch_as_it_was_written():
    def program():
        seen = []

        def looking(prompts, completion_ids, **columns):
            seen.append((copy.deepcopy(prompts), sorted(columns), columns["images"]))
            return reward(completion_ids)

        vision_trainer(data=dataset((0, 0, 0, 0)), reward=looking).train()
        return seen

    assert_unharmed(program)


def test_a_random_transform():
    def shuffled(rows):
        return rows | {"prompt": [[{"role": "user", "content": random.choice(TEXTS)}] for _ in rows["prompt"]]}

    own = {"max_prompt_length": 200} if hasattr(arguments(), "max_prompt_length") else {}
    assert_unharmed(lambda: weights_after(vision_trainer(data=dataset().with_transform(shuffled), **own)))


@needs(trl=">=0.20,<0.26")
def test_a_subclass_that_shortens_its_prompts():
    class Shortening(GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            short = [row | {"prompt": [{"role": "user", "content": "Hi"}]} for row in inputs]
            return super()._generate_and_score_completions(short)

    assert_unharmed(lambda: weights_after(vision_trainer(Shortening, max_prompt_length=18)))


@needs(trl=">=0.20,<0.24")
def test_a_subclass_that_brings_the_images_itself():
    class Converting(GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            return super()._generate_and_score_completions([row | {"image": row["images"][0]} for row in inputs])

    assert_unharmed(lambda: weights_after(vision_trainer(Converting, dataset(column="images"))))


@needs(transformers=">=5")
def test_lora_on_the_language_model_alone():
    def program():
        model = build("idefics3")
        own = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
        parts = {"processing_class": processor("idefics3"), "peft_config": adapters(model, in_the_tower=False)}
        return weights_after(
            GRPOTrainer(model, reward, arguments(learning_rate=1e-2, **own | WORDS_ONLY), dataset(), **parts)
        )

    assert_unharmed(program)


@needs(trl=">=0.20")
def test_stop_tokens_that_are_never_sampled():
    def program():
        trainer = vision_trainer()
        trainer.model.generation_config.eos_token_id = [2, 5]
        return weights_after(trainer)

    assert_unharmed(program)


@needs(trl=">=0.20")
def test_resuming_a_text_model_in_its_first_epoch():
    def program():
        parts = {"train_dataset": datasets.Dataset.from_dict({"prompt": TEXTS})}
        parts["processing_class"] = processor("llava").tokenizer
        with tempfile.TemporaryDirectory() as folder:
            own = {"output_dir": folder, "save_strategy": "steps", "save_steps": 1, "learning_rate": 1e-2}
            own |= {"per_device_train_batch_size": 2, "shuffle_dataset": True}
            GRPOTrainer(llama(), reward, arguments(**own), **parts).train()
            resumed = GRPOTrainer(llama(), reward, arguments(max_steps=2, **own), **parts)
            resumed.train(resume_from_checkpoint=True)
        return resumed.model.state_dict()

    assert_unharmed(program)


@needs(trl=">=0.22,<1.9.1")
def test_a_subclass_that_takes_one_steps_share_of_the_tokens_itself():
    class Corrected(GRPOTrainer):
        def _compute_loss(self, model, inputs):
            count = inputs["num_items_in_batch"] / self.args.steps_per_generation
            return super()._compute_loss(model, inputs | {"num_items_in_batch": count})

    own = {"steps_per_generation": 2, "per_device_train_batch_size": 4, "optim": "sgd"}
    assert_unharmed(lambda: weights_after(vision_trainer(Corrected, **own)))


@needs(trl=">=0.24")
def test_a_subclass_that_trims_its_completions_and_leaves_the_token_types():
    class Trimming(GRPOTrainer):
        def _compute_loss(self, model, inputs):
            trimmed = {name: inputs[name][:, :3] for name in ("completion_ids", "completion_mask")}
            if "token_type_ids" not in inputs:  # from 1.21 they are made for each call of the model
                return super()._compute_loss(model, inputs | trimmed)
            types = inputs["token_type_ids"][:, -inputs["prompt_ids"].shape[1] - inputs["completion_ids"].shape[1] :]
            return super()._compute_loss(model, inputs | trimmed | {"token_type_ids": types})

    one_size = dataset().select([0, 0, 0, 0])
    assert_unharmed(lambda: weights_after(vision_trainer(Trimming, one_size, family="gemma3")))
