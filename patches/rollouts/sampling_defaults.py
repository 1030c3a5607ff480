"""generate() cannot tell a setting that the user chose from one left at its default, and takes the checkpoint's.

`temperature=1.0` thus becomes Qwen's near-greedy default, and all rollouts of a group are alike. A keyword outranks
both, so the trainer's settings are passed that way where the two differ.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault
from vlfix._engine.stack import is_loaded_within
from vlfix._seams import places
from vlfix._seams.generate import with_settings
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.rollout import Rollout, at_sampling
from vlfix._seams.trainers.state import announce_once

_SETTINGS = ("do_sample", "temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def prefer_the_trainer(rollout: Rollout, call: Call) -> None:
    defaults = getattr(call.instance, "generation_config", None)
    if defaults is None:
        return
    if call.get("generation_config").top_k is None:  # to TRL that means no limit; to transformers 5, it means 50
        acted(__name__, is_loaded_within("transformers", ">=5"))
        with_settings(call, top_k=0)
    chosen, blank = call.get("generation_config"), type(defaults)()
    clashes = [
        name for name in _SETTINGS if getattr(defaults, name) not in (getattr(chosen, name), getattr(blank, name))
    ]
    for name in clashes if call.seam.name == "generate" else ():
        if getattr(chosen, name) == getattr(blank, name):
            call.kwargs.setdefault(name, getattr(chosen, name))
    if told := [name for name in clashes if name != "do_sample"]:
        acted(__name__)
        announce_once(rollout.trainer, f"rollouts use the trainer's {', '.join(told)}, not the checkpoint's")


def _has_defaults(subject: Subject) -> bool:
    defaults = subject.model.generation_config
    is_own = any(
        getattr(defaults, name) != getattr(type(defaults)(), name) for name in _SETTINGS if name != "do_sample"
    )
    return is_own or is_loaded_within("transformers", ">=5")  # where a top_k of None means 50


FAULT = Fault(
    id="sampling-defaults",
    kind="wrong",
    trigger="Leaving temperature at 1.0, with a checkpoint that has sampling defaults of its own.",
    effect="temperature=1.0 gives way to the checkpoint's near-greedy default, so a group's rollouts are all alike.",
    remedy="Rollouts use the trainer's sampling settings.",
    affects={"trl": ">=0.20,<0.26.2"},
    harms=_has_defaults,
    upstream=["https://github.com/huggingface/trl/issues/5783"],
    fixes=[*at_sampling(prefer_the_trainer, places.Generate.SAMPLING)],
)
