"""generate() cannot tell a setting that the user chose from one left at its default, and takes the checkpoint's.

`temperature=1.0` thus becomes Qwen's near-greedy default, and all rollouts of a group are alike. For the length of a
rollout, the model's defaults are made to agree with the trainer.
"""

import contextlib
from typing import Any

from vlfix._call import Call
from vlfix._fault import Fault, Wrap
from vlfix._messages import announce

from ._trainer import ROLLOUT, bare_model, overridden

_SETTINGS = ("do_sample", "temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def prefer_the_trainer(call: Call) -> Any:
    trainer = call.instance
    settings = getattr(trainer, "generation_config", None)
    defaults = getattr(bare_model(trainer), "generation_config", None)
    if settings is None or defaults is None or getattr(trainer, "use_vllm", False):
        return call.run()
    chosen = {name: getattr(settings, name) for name in _SETTINGS}
    chosen["top_k"] = chosen["top_k"] or 0  # to TRL, None means no limit; to transformers 5, it means 50
    if not vars(trainer).get("_vlfix_told_sampling"):
        trainer._vlfix_told_sampling, blank = True, type(defaults)()
        if clashes := [n for n in _SETTINGS[1:] if getattr(defaults, n) not in (chosen[n], getattr(blank, n))]:
            announce(f"rollouts use the trainer's {', '.join(clashes)}, not the checkpoint's")
    with contextlib.ExitStack() as stack:
        stack.enter_context(overridden(settings, top_k=chosen["top_k"]))
        stack.enter_context(overridden(defaults, **chosen))
        return call.run()


FAULT = Fault(
    id="sampling-defaults",
    effect="temperature=1.0 gives way to the checkpoint's near-greedy default, so a group's rollouts are all alike.",
    remedy="Rollouts use the trainer's sampling settings.",
    affects={"trl": ">=0.20,<0.26.2"},
    upstream=["https://github.com/huggingface/trl/issues/5783"],
    fixes=[Wrap(ROLLOUT, around=prefer_the_trainer)],
    probe="settings:near_greedy_checkpoint",
)
