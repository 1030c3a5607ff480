"""TRL renders a dummy turn with and without a tool's result, and takes what follows that turn's EOS.

Where a turn ends with another stop token, it takes what follows the whole turn, and so loses the newline after Gemma's.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault
from vlfix._seams.models import Overlay
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.specs import DISTILLATION, GRPO, TOOLS
from vlfix.patches.rollouts._stops import has_other_stops, stop_tokens_of, tokenizer_eos


def continue_after_the_stop_token(call: Call) -> object:
    """Returns the ids that follow a turn's stop token, up to the end of a tool's result."""
    trainer, rendered = call.instance, []
    if not (others := set(stop_tokens_of(trainer)) - {tokenizer_eos(trainer)}):
        return call.run()

    def render(*args: Any, **kwargs: Any) -> Any:
        ids = trainer.processing_class.apply_chat_template(*args, **kwargs)
        rendered.append(ids[0] if isinstance(ids[0], list) else ids)
        return ids

    call.args[0] = Overlay(trainer, processing_class=Overlay(trainer.processing_class, apply_chat_template=render))
    try:
        suffix = call.run()
    except ValueError:
        # TRL 1.0 cannot go on where the turn has no EOS at all.
        if len(rendered) < 2 or tokenizer_eos(trainer) in rendered[0] or rendered[1][: len(rendered[0])] != rendered[0]:
            raise
        suffix = rendered[1][len(rendered[0]) :]
    turn, whole = rendered
    end = len(turn)
    while not trainer.processing_class.decode(turn[end - 1 : end]).strip():  # such as the newline after Gemma's turn
        end -= 1
    # In GLM, the stop token opens the tool's turn.
    right = whole[end:] if turn[end - 1] in others else suffix[1:] if suffix and suffix[0] in others else suffix
    acted(__name__, right != suffix)
    return right


FAULT = Fault(
    id="tool-suffix",
    kind="wrong",
    trigger="Using tools with a checkpoint that does not end a turn with its tokenizer's EOS, such as Gemma3.",
    effect="The tokens between a turn and a tool's result are not those of the chat template.",
    remedy="A tool's result follows the turn's stop token as the template writes it.",
    affects={"trl": ">=0.29.1,<1.20"},
    harms=has_other_stops,
    stock_runs=(),
    trainers=(GRPO.name, DISTILLATION.name),
    feature=TOOLS,
    errors=[ErrorPattern("max() arg is an empty sequence", ["_get_tool_suffix_ids"], needs_a_traceback=True)],
    fixes=[AtTrainer("tool suffix", around=continue_after_the_stop_token)],
)
