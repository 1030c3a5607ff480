"""Steps of a checkpoint that ends each turn with `<turn>` and a newline, and samples on if nothing stops it."""

import copy
import tempfile

import torch
import transformers
from stacks import has

from vlfix._lab.shrinking import tiny
from vlfix._lab.shrinking.processors import with_tool_calls
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.trainers import trainer_for

CALL, ANSWER, RUN_ON = '({"name": "look", "arguments": {}})<end>', "ok<end>", "QRSTUV<eos>"


def look() -> str:
    """Takes a look."""
    return "seen"


def checkpoint(calls_a_tool):
    model, processor = tiny("llava")
    tokenizer = (processor := with_tool_calls(processor)).tokenizer
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    processor.chat_template = processor.chat_template.replace("<eos>", "<end>{{ '\\n' }}")
    if has(trl=">=1.8"):  # before that, a schema reads the answer up to any special token
        tokenizer.response_template = copy.deepcopy(tokenizer.response_template)
        tokenizer.response_template["fields"]["content"]["close"] = "<end>"
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<end>")]
    stock, turns = model._get_logits_processor, []

    def processors(*args, **kwargs):
        text = CALL if calls_a_tool and not turns else ANSWER
        turns.append(script := iter(tokenizer(text + RUN_ON, add_special_tokens=False)["input_ids"]))

        def force(_, scores):
            return scores.index_fill(1, torch.tensor([next(script, tokenizer.eos_token_id)]), 1e4)

        return transformers.LogitsProcessorList([force, *stock(*args, **kwargs)])

    model._get_logits_processor = processors
    return model, processor


def rollout_func(way):
    def sample(trainer, ids):
        with torch.no_grad():
            tokens = trainer.model.generate(torch.tensor([ids]), generation_config=trainer.generation_config)
        tokens = tokens[0, len(ids) :].tolist()
        return tokens[:3] if way == "two turns, cut" else tokens

    def rollout(prompts, trainer):
        ids = [trainer.processing_class.tokenizer("Hi")["input_ids"] for _ in prompts]
        turns = [sample(trainer, own) for own in ids]
        if way != "one turn":
            turns = [
                turn + [40, 41] + sample(trainer, own + turn + [40, 41]) for own, turn in zip(ids, turns, strict=True)
            ]
        return {"prompt_ids": ids, "completion_ids": turns, "logprobs": None}

    return rollout


def step(way, **settings):
    """Returns the text of each completion that was rewarded, and the trainer."""
    model, processor = checkpoint(calls_a_tool=way == "tools")
    lengths = {"max_new_tokens": 20} if way == "OnlineDPO" else {"max_completion_length": 100}
    plan = Plan(
        "llava",
        ["s", "s"] if way == "OnlineDPO" else ["-", "-"],
        way if way == "OnlineDPO" else "GRPO",
        is_lora=True,
        settings=lengths | settings,
    )
    more = {"tools": [look]} if way == "tools" else {} if way == "OnlineDPO" else {"rollout_func": rollout_func(way)}
    texts = []

    def reward(completion_ids, **_):
        texts.extend(processor.decode(ids).replace("<pad>", "") for ids in completion_ids)
        return [float(place) for place in range(len(completion_ids))]

    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_for(plan, model, processor, folder, **more)
        trainer.reward_funcs = [reward]
        trainer.train()
    return texts, trainer


def share_past_the_turn(way):
    texts, _ = step(way)
    return sum("QRS" in text for text in texts) / len(texts)
