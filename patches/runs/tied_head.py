"""4.x saved `tie_word_embeddings` in a model's text config, and 5.x looks for it only in the outer one.

Such a checkpoint holds no head of its own, so the head loads at random.
"""

from collections.abc import Mapping
from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap

_KEY = "tie_word_embeddings"


def _is_only_in_the_text_config(saved: Mapping[str, Any]) -> bool:
    text = saved.get("text_config")
    return _KEY not in saved and isinstance(text, dict) and text.get(_KEY) is True


def read_it_from_the_text_config(call: Call) -> None:
    saved = call.get("config_dict")
    if _KEY not in call.kwargs and _is_only_in_the_text_config(saved):
        call.set("config_dict", saved | {_KEY: True})


FAULT = Fault(
    id="tied-head",
    kind="wrong",
    trigger="Loading a checkpoint with a tied head that was saved by transformers 4.",
    effect="The head is not tied to the embeddings, and loads with random weights.",
    remedy="The text config's setting counts when the outer config has none.",
    affects={"transformers": ">=5.0"},
    harms=lambda subject: _is_only_in_the_text_config(subject.saved_config),
    upstream=["https://github.com/huggingface/transformers/issues/45857"],
    fixes=[
        Wrap(
            "transformers.configuration_utils:PreTrainedConfig.from_dict",
            prepare=read_it_from_the_text_config,
            needs=("config_dict",),
        )
    ],
)
