"""A step in which every other row calls a tool that returns an image, against each turn of each sample alone."""

import tempfile

import torch
import transformers

from vlfix._lab.case import gap
from vlfix._lab.shrinking import tiny
from vlfix._lab.shrinking.processors import with_tool_calls
from vlfix._lab.steps.plan import Plan, noise_image
from vlfix._lab.steps.recorded import trainer_for

CALL, ANSWER, RETURNED = '({"name": "look", "arguments": {}})<eos>', "ok<eos>", noise_image(7, (64, 128))


def returning(image):
    def look() -> list:
        """Returns an image."""
        return [{"type": "image", "image": image}]

    return look


look = returning(RETURNED)


def _steer(model, tokenizer, sampled):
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


def _alone(plan, row, turn, is_after_the_tool=False, look=look):
    """The log-probs of one turn, given only what came before it."""
    model, processor = tiny(plan.family)

    def written(content, role):
        turns = [{"role": role, "content": content}]
        return processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)

    media = plan.media(row) + look() * is_after_the_tool
    text = written([*plan.media(row), {"type": "text", "text": plan.question(row)}], "user")
    text += CALL + written(look(), "tool").removeprefix("<bos>") if is_after_the_tool else ""
    kinds = {part["type"] for part in media}
    shown = {f"{kind}s": [[part[kind] for part in media if part["type"] == kind]] for kind in kinds}
    batch = processor(text=[text + turn], **shown, add_special_tokens=False, return_tensors="pt")
    length = len(processor.tokenizer(turn, add_special_tokens=False)["input_ids"])
    logps = model(**batch).logits[0, -length - 1 : -1].log_softmax(-1)
    return logps.gather(1, batch["input_ids"][0, -length:, None])[:, 0]


def tool_step_error(family, rows, returned=RETURNED, shown=RETURNED, **settings):
    """The worst gap of the loss, on every turn, and of the rollout's second turn. It takes two rows."""
    plan = Plan(family, rows.split(), source="messages", settings={"max_completion_length": 600} | settings)
    model, processor = tiny(family)
    sampled, gaps = [], []
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_for(plan, model, with_tool_calls(processor), folder, tools=[returning(returned)])
        score = trainer._get_per_token_logps_and_entropies

        def note(model, ids, mask, kept, **more):
            result = score(model, ids, mask, kept, **more)
            for own, real, logps in zip(ids, mask.bool(), result[0], strict=True):
                text, logps = processor.tokenizer.decode(own[real]), logps[real[-kept:]]
                row, has_called = int(plan.question(1) in text), "look" in text
                last = _alone(plan, row, ANSWER, has_called, returning(shown))
                first = _alone(plan, row, CALL) if has_called else last
                gaps.append(max(gap(logps[: len(first)], first), gap(logps[-len(last) :], last)))
            return result

        trainer._get_per_token_logps_and_entropies = note
        _steer(model, processor.tokenizer, sampled)
        trainer.train()
    assert len(gaps) == 4
    answer = processor.tokenizer(ANSWER, add_special_tokens=False)["input_ids"]
    for row in (0, 1):
        found = torch.stack([step[row, token] for step, token in zip(sampled[1], answer, strict=True)])
        gaps.append(gap(found, _alone(plan, row, ANSWER, True, returning(shown))))
    return max(gaps)
