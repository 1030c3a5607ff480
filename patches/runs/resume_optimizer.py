"""A sharded checkpoint is read into a template, and accelerate's template for a new optimizer holds no state.

Nothing is loaded, so a resumed run starts Adam's moments from zero. torch can make a template that has the state.
From 1.13 accelerate takes that for FSDP2, and then crashes on a weight that has never had a gradient.
"""

import dataclasses
import re
from pathlib import Path

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._engine.stack import is_loaded_within
from vlfix._seams.trainers.specs import RESUMING

_WRAPPERS = re.compile(r"_checkpoint_wrapped_module\.|_orig_mod\.")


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
    template = get_optimizer_state_dict(model, optimizer)
    checkpoint.load(
        {"optimizer": template}, checkpoint_id=folder, planner=checkpoint.DefaultLoadPlanner(allow_partial_load=True)
    )
    set_optimizer_state_dict(model, optimizer, template)
    return None


def allow_weights_without_a_state(call: Call) -> None:
    """torch refuses a whole state that has nothing for a weight, such as a projector's after steps on text alone."""
    saved, optimizer, options = call.get("optim_state_dict"), call.get("optimizers"), call.get("options")
    if not options or not hasattr(optimizer, "param_groups") or not {"state", "param_groups"} <= set(saved or ()):
        return
    names = [name for group in saved["param_groups"] for name in group.get("params", ())]
    # A weight that the saved optimizer never had is another matter, and stays refused.
    has_the_same_weights = len(names) == sum(len(group["params"]) for group in optimizer.param_groups)
    is_of_this_model = {_WRAPPERS.sub("", name) for name, _ in call.get("model").named_parameters()} >= set(names)
    if options.strict and has_the_same_weights and is_of_this_model and not set(names) <= saved["state"].keys():
        acted(__name__, earns_credit=False)
        call.set("options", dataclasses.replace(options, strict=False))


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
            prepare=allow_weights_without_a_state,
            needs=("model", "optimizers", "optim_state_dict", "options"),
            only_on={"torch": ">=2.10"},
        ),
    ],
)
