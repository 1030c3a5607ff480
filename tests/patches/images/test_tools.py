"""A tool that returns a picture, in the middle of some rows' completions."""

import pytest
import torch
import transformers
from stacks import needs

pytest.importorskip("trl")

from vlfix._lab.case import TOLERANCE, gap
from vlfix._lab.shrinking import tiny
from vlfix._lab.shrinking.processors import with_tool_calls
from vlfix._lab.steps.plan import Plan, picture
from vlfix._lab.steps.recorded import trainer_for

CALL, ANSWER, RETURNED = '({"name": "look", "arguments": {}})<eos>', "ok<eos>", picture(7, (64, 128))


def look() -> list:
    """Returns a picture."""
    return [{"type": "image", "image": RETURNED}]


def steer(model, tokenizer, sampled):
    """In the first turn, every other row calls the tool."""
    stock = model._get_logits_processor

    def processors(*args, **kwargs):
        steps = []
        sampled.append(steps)

        def force(_, scores):
            steps.append(scores.log_softmax(-1))
            for row in range(len(scores)):
                text = CALL if len(sampled) == 1 and row % 2 else ANSWER
                script = tokenizer(text, add_special_tokens=False)["input_ids"]
                scores[row, script[min(len(steps), len(script)) - 1]] = 1e4
            return scores

        return transformers.LogitsProcessorList([force, *stock(*args, **kwargs)])

    model._get_logits_processor = processors


def alone(plan, row, with_tool):
    """The log-probs of the last answer."""
    model, processor = tiny(plan.family)
    media = plan.media(row)
    write = lambda content, role: processor.apply_chat_template(  # noqa: E731
        [{"role": role, "content": content}], add_generation_prompt=True, tokenize=False
    )
    text = write([*media, {"type": "text", "text": plan.question(row)}], "user")
    text += CALL + write(look(), "tool").removeprefix("<bos>") if with_tool else ""
    images = [part["image"] for part in media] + [RETURNED] * with_tool
    batch = processor(
        text=[text + ANSWER], images=[images] if images else None, add_special_tokens=False, return_tensors="pt"
    )
    return model(**batch).logits[0, -4:-1].log_softmax(-1).gather(1, batch["input_ids"][0, -3:, None])[:, 0]


@needs(trl=">=1.20")
@pytest.mark.parametrize("rows", ["s -", "- -"])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3", "idefics3"])
def test_the_later_turn_and_the_loss_see_the_picture(patched, tmp_path, family, rows):
    plan = Plan(family, rows.split(), source="messages", settings={"max_completion_length": 200})
    model, processor = tiny(family)
    trainer = trainer_for(plan, model, with_tool_calls(processor), str(tmp_path), tools=[look])
    sampled, scored, score = [], {}, trainer._get_per_token_logps_and_entropies

    def note(model, ids, mask, kept, **more):
        result = score(model, ids, mask, kept, **more)
        for own, real, logps in zip(ids, mask, result[0], strict=True):
            text = processor.tokenizer.decode(own[real.bool()])
            scored[int(plan.question(1) in text), "look" in text] = logps[real[-kept:].bool()][-3:]
        return result

    trainer._get_per_token_logps_and_entropies = note
    steer(model, processor.tokenizer, sampled)
    trainer.train()
    assert len(scored) == 4 and max(gap(logps, alone(plan, *key)) for key, logps in scored.items()) < TOLERANCE
    answer = processor.tokenizer(ANSWER, add_special_tokens=False)["input_ids"]
    for row in (0, 1):
        found = torch.stack([step[row, token] for step, token in zip(sampled[1], answer, strict=True)])
        assert gap(found, alone(plan, row, True)) < TOLERANCE
