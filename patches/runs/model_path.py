"""Qwen-VL's config writes the model's path on itself, and reads it back from its text config, where it is empty."""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._seams.subject import built_on


def keep_the_path(call: Call) -> None:
    config = call.get("config")
    if (path := getattr(config, "__dict__", {}).get("_name_or_path")) and not config._name_or_path:
        acted(__name__)
        config.text_config._name_or_path = path


FAULT = Fault(
    id="model-path",
    kind="crash",
    trigger="Training Qwen2-VL or Qwen2.5-VL with a reference model, or letting the trainer load the processor.",
    setting="a reference model",
    effect="The model forgets where it came from, so the trainer cannot load anything from there.",
    remedy="The config gives back the path that the model was loaded from.",
    affects={"transformers": "==4.57.5"},
    harms=built_on("qwen2_vl", "qwen2_5_vl"),
    errors=["Can't load the configuration of ''"],
    fixes=[Wrap("transformers.modeling_utils:PreTrainedModel.__init__", prepare=keep_the_path, needs=("config",))],
)
