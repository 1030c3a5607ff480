"""4.x saved `tie_word_embeddings` in a model's text config, and 5.x looks for it only in the outer one.

Such a checkpoint holds no head of its own, so the head loads at random.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._seams.forward import holds_no_values
from vlfix._seams.models import is_model
from vlfix._seams.upstream import Module
from vlfix.patches.runs._saved_weights import saved_keys

_CHECKED = "_vlfix_head_is_checked"
_KEY = "tie_word_embeddings"


def _is_only_in_the_text_config(saved: Mapping[str, Any]) -> bool:
    text = saved.get("text_config")
    return _KEY not in saved and isinstance(text, dict) and text.get(_KEY) is True


def read_tying_from_the_text_config(call: Call) -> None:
    saved = call.get("config_dict")
    if _KEY not in call.kwargs and _is_only_in_the_text_config(saved):
        acted(__name__)
        call.set("config_dict", saved | {_KEY: True})


def _folder_of(model: Module) -> Path | None:
    from transformers.utils import cached_file

    try:
        return Path(cached_file(model.name_or_path, "config.json", local_files_only=True)).parent
    except (OSError, ValueError, TypeError):  # it was built from a config, or its folder is gone
        return None


def refuse_a_random_head(model: Module, _: object) -> None:
    """Refuses a model that was loaded before `apply()` with a random head."""
    # Tying it now could discard a head that has been trained since.
    text = getattr(getattr(model, "config", None), "text_config", None) if is_model(type(model)) else None
    if getattr(text, _KEY, None) is not True or getattr(model.config, _KEY, None) or _CHECKED in vars(model):
        return
    head = getattr(model.get_output_embeddings(), "weight", None)
    if head is None or holds_no_values(head) or not (saved := (folder := _folder_of(model)) and saved_keys(folder)):
        return
    is_left_out = not any("lm_head" in name for name in saved)
    is_left_out = is_left_out and _is_only_in_the_text_config(json.loads((folder / "config.json").read_bytes()))
    if is_left_out and not head.equal(model.get_input_embeddings().weight.to(head.device)):
        raise ValueError(
            f"vlfix: this {type(model).__name__} was loaded before vlfix.apply(), from a checkpoint whose head is "
            "tied, and got a random head. Call apply() first, and load the model again. To go on regardless, skip "
            "tied-head."
        )
    setattr(model, _CHECKED, True)


FAULT = Fault(
    id="tied-head",
    kind="wrong",
    trigger="Loading a checkpoint with a tied head that was saved by transformers 4.",
    effect="The head is not tied to the embeddings, and loads with random weights.",
    remedy="The text config's setting counts when the outer config has none.",
    affects={"transformers": ">=5.0"},
    harms=lambda subject: _is_only_in_the_text_config(subject.saved_config),
    catch_up=refuse_a_random_head,
    upstream=["https://github.com/huggingface/transformers/issues/45857"],
    fixes=[
        Wrap(
            "transformers.configuration_utils:PreTrainedConfig.from_dict",
            prepare=read_tying_from_the_text_config,
            needs=("config_dict",),
        )
    ],
)
