"""The probe of tool-suffix."""

import tempfile
from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.shrinking import tiny
from vlfix._lab.shrinking.processors import with_tool_calls
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.trainers import trainer_for


def _after_another_stop_token(family: str) -> float:
    """The template ends each turn with `<end>` and a newline, as Gemma's does."""
    model, processor = tiny(family)
    tokenizer = (processor := with_tool_calls(processor)).tokenizer
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    processor.chat_template = processor.chat_template.replace("<eos>", "<end>{{ '\\n' }}")
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<end>")]
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.chat_template = processor.chat_template
        given = processor if has_trl(">=1.1") else tokenizer  # earlier releases take no tools beside a processor
        trainer = trainer_for(Plan(family, ["-", "-"]), model, given, folder)
        suffix = trainer._get_tool_suffix_ids([{"role": "tool", "name": "look", "content": "seen"}])
    return float(tokenizer.decode(suffix) != "\n<turn>seen<end>\n<turn>A:")


def cases() -> Iterator[Case]:
    from trl import GRPOTrainer

    if hasattr(GRPOTrainer, "_get_tool_suffix_ids"):
        yield case(_after_another_stop_token, "llava")
