"""A sharded checkpoint is read into a template, and accelerate's template for a new optimizer holds no state.

Nothing is loaded, so a resumed run starts Adam's moments from zero. torch can make a template that has the state.
From 1.13 accelerate takes that for FSDP2, and then crashes on a weight that has never had a gradient.
"""

import dataclasses
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._engine.stack import is_loaded_within
from vlfix._seams.trainers.specs import RESUMING

_WRAPPERS = re.compile(r"_checkpoint_wrapped_module\.|_fsdp_wrapped_module\.|_orig_mod\.")


def _weights_of(model: Any) -> dict[str, Any]:
    return {_WRAPPERS.sub("", name): weight for name, weight in model.named_parameters()}


def _forget(optimizer: Any, weights: Iterable[Any]) -> None:
    """torch makes a template by a step with zero gradients, which Adam would count as these weights' first."""
    for weight in weights:
        optimizer.state.pop(weight, None)


def load_its_state(call: Call) -> object:
    plugin, model, optimizer = call.get("fsdp_plugin"), call.get("model"), call.get("optimizer")
    folder = Path(call.get("input_dir")) / f"optimizer_{call.get('optimizer_index') or 0}"
    is_fsdp2 = getattr(plugin, "fsdp_version", 1) == 2
    if "SHARDED" not in str(plugin.state_dict_type) or optimizer.state or not (folder / ".metadata").exists():
        return call.run()
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

    keys = checkpoint.FileSystemReader(folder).read_metadata().state_dict_metadata
    saved = {
        key.removeprefix("optimizer.state.").rpartition(".")[0] for key in keys if key.startswith("optimizer.state.")
    }
    is_complete = len(saved) == sum(
        weight.requires_grad for group in optimizer.param_groups for weight in group["params"]
    )
    if not saved or (is_complete and is_fsdp2 and is_loaded_within("accelerate", ">=1.13")):
        return call.run()
    acted(__name__)
    optimizer = getattr(optimizer, "optimizer", optimizer)  # accelerate's wrapper steps only when gradients are synced
    template: dict[str, Any] = get_optimizer_state_dict(model, optimizer)
    checkpoint.load(
        {"optimizer": template}, checkpoint_id=folder, planner=checkpoint.DefaultLoadPlanner(allow_partial_load=True)
    )
    unsaved = template["state"].keys() - saved
    set_optimizer_state_dict(model, optimizer, template)
    _forget(optimizer, (weight for name, weight in _weights_of(model).items() if name in unsaved))
    return None


def _without_a_state(saved: Any, optimizer: Any, weights: Collection[str]) -> set[str]:
    if not {"state", "param_groups"} <= set(saved or ()):
        return set()
    names = [name for group in saved["param_groups"] for name in group.get("params", ())]
    # A weight that the saved optimizer never had is another matter, and stays refused.
    has_the_same_weights = len(names) == sum(len(group["params"]) for group in optimizer.param_groups)
    return set(names) - saved["state"].keys() if has_the_same_weights and set(names) <= set(weights) else set()


def allow_weights_without_a_state(call: Call) -> object:
    """torch refuses a whole state that has nothing for a weight, such as a projector's after steps on text alone."""
    import torch

    optimizer, options = call.get("optimizers"), call.get("options")
    if not options or not options.strict or not hasattr(optimizer, "param_groups"):
        return call.run()
    weights = _weights_of(call.get("model"))
    found = [_without_a_state(call.get("optim_state_dict"), optimizer, weights)]
    if options.broadcast_from_rank0 and torch.distributed.is_initialized():  # only that rank has read the file
        torch.distributed.broadcast_object_list(found)
    if not found[0]:
        return call.run()
    acted(__name__, earns_credit=False)
    call.set("options", dataclasses.replace(options, strict=False))
    result = call.run()
    _forget(optimizer, map(weights.get, found[0]))
    return result


FAULT = Fault(
    id="resume-optimizer",
    kind="wrong",
    trigger="Resuming under FSDP from a SHARDED_STATE_DICT, which older accelerates save by default for FSDP2.",
    setting="resuming under FSDP",
    effect="A resume does not load the optimizer's state, and the run goes on with a new one.",
    remedy="That state is read from the checkpoint.",
    affects={"trl": ">=0.20"},
    feature=RESUMING,
    errors=["Missing key in checkpoint state_dict: optimizer.state....", "Missing optimizer state for parameter"],
    fixes=[
        Wrap(
            "accelerate.utils.fsdp_utils:load_fsdp_optimizer",
            around=load_its_state,
            needs=("fsdp_plugin", "optimizer", "model", "input_dir"),
            only_on={"torch": ">=2.5"},
        ),
        Wrap(
            "torch.distributed.checkpoint.state_dict:set_optimizer_state_dict",
            around=allow_weights_without_a_state,
            needs=("model", "optimizers", "optim_state_dict", "options"),
            only_on={"torch": ">=2.10"},
        ),
    ],
)
