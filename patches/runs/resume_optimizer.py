"""A sharded checkpoint is read into a template, and accelerate's template for a new optimizer holds no state.

Nothing is loaded, so a resumed run starts Adam's moments from zero. torch can make a template that has the state.
From 1.13 accelerate takes that for FSDP2, and then crashes on a weight that has never had a gradient.
"""

from pathlib import Path

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._engine.stack import is_loaded_within
from vlfix._seams.trainers.specs import RESUMING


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


FAULT = Fault(
    id="resume-optimizer",
    kind="wrong",
    trigger="Resuming under FSDP from a SHARDED_STATE_DICT, which older accelerates save by default for FSDP2.",
    setting="resuming under FSDP",
    effect="A resume does not load the optimizer's state, and the run goes on with a new one.",
    remedy="That state is read from the checkpoint.",
    affects={"trl": ">=0.20"},
    feature=RESUMING,
    errors=["Missing key in checkpoint state_dict: optimizer.state...."],
    fixes=[
        Wrap(
            "accelerate.utils.fsdp_utils:load_fsdp_optimizer",
            around=load_its_state,
            needs=("fsdp_plugin", "optimizer", "model", "input_dir"),
            only_on={"torch": ">=2.5"},
        )
    ],
)
