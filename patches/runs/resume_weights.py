"""`save_pretrained` writes a model's keys under their old names, and the trainer loads them back under no mapping.

It logs every key as missing, and trains on from the weights that it started with. An adapter is lost in another way:
beside a folder such as TRL's `ref`, some releases load only that folder. Checkpoints are only ever read.
"""

import copy
import re
from collections.abc import Iterable
from pathlib import Path

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.messages import announce, warn
from vlfix._engine.records import DECLINED, Fault, Wrap
from vlfix._seams.models import is_model
from vlfix._seams.towers import kinds_taken
from vlfix._seams.trainers.specs import RESUMING
from vlfix._seams.training import TRAINER
from vlfix._seams.upstream import Module, Trainer
from vlfix.patches.runs._saved_weights import saved_keys

_OF_ANOTHER_MODEL = "Give the trainer the model that this checkpoint was saved from."
_OF_AN_ENCODER = (
    "PEFT saves only the output of a prompt encoder that has layers of its own, so training cannot go on from it. "
    "For inference, load the checkpoint with PeftModel.from_pretrained."
)


def _left_unloaded(model: Module, loaded: Iterable[str]) -> list[str]:
    """Returns the weights that these names do not reach. A tied weight needs only one of its names."""
    weights = model.state_dict(keep_vars=True)
    excused = {*loaded, *(getattr(model, "_keys_to_ignore_on_save", None) or ())}
    reached = {id(weight) for name, weight in weights.items() if name in excused}
    return [name for name, weight in weights.items() if id(weight) not in reached]


def _refuse(call: Call, names: list[str], remedy: str = _OF_ANOTHER_MODEL) -> None:
    # A text model's run is left to transformers, which logs a model's missing weights, but not a prompt encoder's.
    if not names or not (remedy is _OF_AN_ENCODER or kinds_taken(call.instance.model)):
        return
    complaint = f"{_folder(call)} would leave {len(names)} trained weights unloaded: {', '.join(names[:8])}"
    complaint += ", ..." * (len(names) > 8) + f". {remedy}"
    owner = next(cls for cls in type(call.instance).__mro__ if call.seam.name in vars(cls))
    if owner is call.seam.owner:
        raise ValueError(f"vlfix: {complaint} If they are meant to start afresh, skip resume-weights.")
    warn(f"{complaint} If {owner.__name__}.{call.seam.name} loads them itself, all is well.")


def _folder(call: Call) -> Path:
    return Path(call.get("resume_from_checkpoint") or call.instance.state.best_model_checkpoint)


def _is_sharded(trainer: Trainer) -> bool:
    """Says whether DeepSpeed or FSDP is in use. They keep checkpoints of their own, under the model's own names."""
    return bool(trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)


def _trained_weights(trainer: Trainer) -> set[str]:
    """An optimizer that the user has built may hold only some of the weights that take a gradient."""
    groups = getattr(trainer.optimizer, "param_groups", None)
    held = groups and {id(weight) for group in groups for weight in group["params"]}
    weights = trainer.model.named_parameters(remove_duplicate=False)
    return {name for name, weight in weights if weight.requires_grad and (not held or id(weight) in held)}


def load_under_the_right_names(call: Call) -> object:
    model, folder = call.instance.model, _folder(call)
    if _is_sharded(call.instance) or not is_model(type(model)) or getattr(model, "_hf_peft_config_loaded", False):
        return DECLINED
    if (saved := saved_keys(folder)) is None or not (unloaded := _left_unloaded(model, saved)):
        return DECLINED
    trained = _trained_weights(call.instance)
    if saved <= model.state_dict().keys():  # nothing is renamed, and some are not there
        _refuse(call, [name for name in unloaded if name in trained])
        return DECLINED
    import torch

    widest = max(
        (weight.dtype for weight in model.parameters() if weight.is_floating_point()), key=lambda d: d.itemsize
    )
    options = {"config": copy.deepcopy(model.config), "torch_dtype": widest, "attn_implementation": "eager"}
    with torch.random.fork_rng([]):
        twin, report = type(model).from_pretrained(folder, **options, output_loading_info=True)
    weights = {name: value for name, value in twin.state_dict().items() if name not in report["missing_keys"]}
    _refuse(call, [name for name in _left_unloaded(model, weights) if name in trained])
    acted(__name__)
    model.load_state_dict(weights, strict=False)
    announce(f"loaded {len(unloaded)} weights that the checkpoint holds under other names")
    return None


def _writes(model: Module) -> dict[str, tuple[int, ...]]:
    """Returns, for each weight that the main adapter trains, a value that changes when it is written to or replaced."""
    weights = [(name, weight) for name, weight in model.named_parameters() if "default" in name.split(".")]
    return {name: (id(weight), weight.data_ptr(), weight._version) for name, weight in weights if weight.requires_grad}


def load_the_main_adapter(call: Call) -> object:
    """Goes by which weights stock wrote to. PEFT's `missing_keys` also lists those that it loads in other ways."""
    model, folder = call.instance.model, _folder(call)
    if _is_sharded(call.instance) or not hasattr(model, "get_base_model") or "default" not in model.peft_config:
        return call.run()
    if not (folder / "adapter_config.json").exists():
        return call.run()
    before, result = _writes(model), call.run()

    def unloaded() -> list[str]:
        return [name for name, value in _writes(model).items() if value == before.get(name)]

    if unloaded():
        import peft

        acted(__name__)
        report = peft.set_peft_model_state_dict(model, peft.load_peft_weights(str(folder), device="cpu"), "default")
        names = [name for name in unloaded() if name in report.missing_keys]
        _refuse(call, names, _OF_AN_ENCODER if model.peft_config["default"].is_prompt_learning else _OF_ANOTHER_MODEL)
    return result


def load_an_adapter_under_fsdp1(call: Call) -> object:
    """PEFT misreads the names of FSDP1's wrappers, and reads them from a state dict that only the first rank has."""
    model, saved = call.get("model"), call.get("state_dict")
    if (
        type(model).__name__ != "FullyShardedDataParallel"
        or not call.get("adapter_only")
        or not hasattr(model, "peft_config")
    ):
        return DECLINED
    from accelerate.utils import broadcast_object_list

    (names,) = broadcast_object_list([list(model.state_dict())])
    adapter = re.compile(rf"(\.modules_to_save)?\.{re.escape(model.active_adapter)}(?=\.|$)")
    by_saved_name = {adapter.sub("", name): name for name in names if adapter.search(name)}
    if not saved.keys() <= {*by_saved_name, *names}:  # a method whose saved names follow another rule
        return DECLINED
    acted(__name__)
    return model.load_state_dict({by_saved_name.get(name, name): value for name, value in saved.items()}, strict=False)


FAULT = Fault(
    id="resume-weights",
    kind="wrong",
    trigger="Resuming from a checkpoint, or loading the best model at the end.",
    effect="A resume does not load the trained weights, and the run goes on from those that it started with.",
    remedy="They are loaded under the model's own names, or the run stops and names them.",
    affects={"trl": ">=0.20"},
    requires=["stale-positions"],
    errors=["There were missing keys in the checkpoint model loaded: ['...', '"],
    upstream=["https://github.com/huggingface/transformers/issues/43701"],
    feature=RESUMING,
    evidence=lambda trainer, _: trainer.args.load_best_model_at_end,  # which comes after any check
    fixes=[
        *(
            Wrap(f"{TRAINER}.{method}", replace=load_under_the_right_names, around=load_the_main_adapter)
            for method in ("_load_from_checkpoint", "_load_best_model")
        ),
        Wrap(
            "accelerate.utils.fsdp_utils:_set_model_state_dict",
            replace=load_an_adapter_under_fsdp1,
            needs=("model", "state_dict", "adapter_only"),
            only_on={"peft": ">=0.20"},
        ),
    ],
)
