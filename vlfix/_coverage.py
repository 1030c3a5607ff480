"""Which fixes are in force for one trainer, whose class or whose model's layers may go round them."""

import inspect
from dataclasses import replace

from vlfix._advice.harms import can_harm
from vlfix._engine import registry, selection, stack
from vlfix._engine.patch import Patch
from vlfix._engine.records import PHASES, EachClass, Fault, Wrap
from vlfix._engine.report import FaultStatus, Report
from vlfix._engine.seam import Seam, seam_at
from vlfix._engine.wrappers import reachable
from vlfix._seams.models import submodules
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.parts import has_environments, replacing_class, sees_images, uses_liger
from vlfix._seams.trainers.specs import BATCHED, LIGER, RESUMING, SEVERAL_RANKS, TOOLS, VLLM, TrainerSpec, find_spec
from vlfix._seams.upstream import Module, Trainer

_FOLLOWING_A_ROLLOUT = ("rollout", "pairs", "planning")
"""The steps at which a fault's fixes learn of the rows. At the others, the shared fixes only keep the books."""


def features_of(trainer: Trainer, is_resumed: bool) -> list[str]:
    is_used = {
        TOOLS: getattr(trainer, "tools", None) or has_environments(trainer),
        LIGER: uses_liger(trainer),
        VLLM: getattr(trainer, "use_vllm", False),
        RESUMING: is_resumed or getattr(getattr(trainer, "args", None), "load_best_model_at_end", False),
        SEVERAL_RANKS: getattr(getattr(trainer, "accelerator", None), "num_processes", 1) > 1
        or any(getattr(trainer, name, False) for name in ("is_deepspeed_enabled", "is_fsdp_enabled")),
    }
    return [feature for feature, value in is_used.items() if value]


def can_harm_the_run(fault: Fault, trainer: Trainer) -> bool:
    # A fault that has no test of its own is no ground for stopping a text model.
    if fault.kind in ("waste", "speed-up") or not (fault.harms or fault.feature or sees_images(trainer)):
        return False
    return can_harm(fault, Subject.of(trainer), stack.detect())


def _is_needed_there(fault: Fault, fix: Wrap | EachClass, name: str, spec: TrainerSpec) -> bool:
    steps = {method.step for method in spec.methods if method.name == name}
    homes = {getattr(getattr(fix, phase), "__module__", None) for phase in PHASES}
    return bool(steps.intersection(_FOLLOWING_A_ROLLOUT)) or (
        registry.modules().get(fault.id) in homes and "rewards" not in steps
    )


def _bypassing_overrides(patch: Patch, trainer: Trainer, spec: TrainerSpec | None, features: list[str]) -> list[str]:
    """Returns the trainer's methods that take the place of ones which the fault's fixes sit on."""
    found = []
    for fix, seam in patch.bound:
        if not isinstance(fix, Wrap) or not isinstance(seam.owner, type) or fix.feature not in (None, *features):
            continue
        if fix.trainer and not (spec and spec.is_online and _is_needed_there(patch.fault, fix, seam.name, spec)):
            continue
        cls = replacing_class(trainer, seam.name, seam.owner)
        if spec and spec.is_online and cls is spec.bound_class():  # TRL's own loaders of rows cut no tensors
            continue
        if cls and fix not in getattr(seam_at(cls, seam.name), "fixes", ()):
            found.append(f"{cls.__name__}.{seam.name}")
    return found


def _runs_through(module: Module, seam: Seam) -> bool:
    """Says whether a method that is stored on the instance, as Liger's is, still leads to the fixes on its class."""
    stored = vars(module).get(seam.name)
    return stored is None or any(each is seam.wrapper for each in reachable(stored, module))


def _layers_round(patch: Patch, by_class: dict[type, Module]) -> tuple[list[str], bool]:
    """Returns the copies that the model runs in place of patched layers, and whether it has a patched layer at all."""
    found, has_any = list[str](), False
    for fix in [fix for fix in patch.fixes if isinstance(fix, EachClass) and not fix.trainer]:
        seams, copies, is_in_force = [seam for bound, seam in patch.bound if bound is fix], [], False
        for cls, module in by_class.items():
            if of_this_class := [seam for seam in seams if seam.owner in cls.__mro__]:
                is_in_force |= _runs_through(module, of_this_class[0]) or len(of_this_class) > 1
                copies.append(f"the {fix.method} that is set on a {cls.__name__}")
            elif inspect.isfunction(vars(cls).get(fix.method)) and any(
                seam.owner.__name__ == cls.__name__ for seam in seams
            ):
                copies.append(f"{cls.__module__}.{cls.__name__}.{fix.method}")
        found, has_any = found + copies * (not is_in_force), has_any or is_in_force
    return found, has_any


def _samples_its_own_rollouts(trainer: Trainer) -> bool:
    return any(hasattr(each, "num_generations") for each in (trainer, getattr(trainer, "args", None)))


def _is_transformers_own(trainer: Trainer) -> bool:
    return type(trainer).__module__.startswith("transformers.")


def _for_the_trainer(
    entry: FaultStatus, fault: Fault, patch: Patch | None, trainer: Trainer, modules: dict[type, Module]
) -> FaultStatus:
    spec, name = find_spec(trainer), type(trainer).__name__
    features = features_of(trainer, is_resumed=True)
    has_steps = bool(fault.trainers) or any(isinstance(fix, AtTrainer) for fix in fault.fixes)
    served = set(fault.trainers) or {name for fix in fault.fixes if isinstance(fix, AtTrainer) for name in fix.trainers}
    if has_steps and not spec and not _is_transformers_own(trainer):
        is_of_rollouts = not served.isdisjoint(BATCHED) and fault.feature in (None, *features)
        if patch and is_of_rollouts and _samples_its_own_rollouts(trainer):
            return replace(entry, state="bypassed", reason=f"{name}, which is not built on a trainer of TRL's")
        return replace(entry, state="unknown", reason=f"vlfix does not know {name}, and only watches its run")
    if entry.state == "not needed":
        return entry
    if fault.feature not in (None, *features):
        return replace(entry, state="not needed", reason=f"this run does not use {fault.feature}")
    if has_steps and not (spec and spec.name in served):
        return replace(entry, state="not needed", reason=f"it is a fault of other trainers than {name}")
    if patch is None:
        return entry
    for failure in patch.failures:
        if failure.trainer == getattr(spec, "name", None) and failure.feature in (None, *features):
            return replace(entry, state="failed", reason=failure.reason)
    if entry.state in ("failed", "displaced"):
        return entry
    copies, has_a_layer = _layers_round(patch, modules)
    if ways_round := dict.fromkeys(_bypassing_overrides(patch, trainer, spec, features) + copies):
        return replace(entry, state="bypassed", reason=", ".join(ways_round))
    if not has_a_layer and all(isinstance(fix, EachClass) for fix in patch.fixes):
        return replace(entry, state="not needed", reason="this model has no layer with this fault")
    return entry


def covered(trainer: Trainer | None) -> Report:
    """Returns each fault's state for this trainer's class and layers. It runs none of the user's code."""
    report = selection.status()
    if trainer is None:
        return report
    patches = {patch.fault.id: patch for patch in selection.all_patches()}
    modules: dict[type, Module] = {type(module): module for module in submodules(trainer.model)}
    entries = [
        _for_the_trainer(report[fault.id], fault, patches.get(fault.id), trainer, modules)
        for fault in registry.faults()
    ]
    return replace(report, faults=tuple(entries))


def status(trainer: Trainer | None = None) -> Report:
    """Returns the versions found, and each fault's state as it is at this moment.

    Given a trainer, it answers for that run. A fault is then `not needed` where it cannot harm the model, and
    `bypassed` where the trainer's class or a copy of a layer goes round its fix. The `reason` names that method.
    A fault of TRL's trainers is `unknown` in a trainer that vlfix does not know.
    """
    if trainer is None:
        return selection.status()
    if isinstance(trainer, type) or not hasattr(getattr(trainer, "model", None), "_modules"):
        given = f"the class {trainer.__name__}" if isinstance(trainer, type) else f"a {type(trainer).__name__}"
        raise TypeError(f"vlfix.status takes nothing, or a transformers.Trainer that has its model, and got {given}.")

    def for_the_model(entry: FaultStatus, fault: Fault) -> FaultStatus:
        is_spared = (
            fault.harms
            and entry.state not in ("not needed", "unknown")
            and not entry.acted
            and not can_harm(fault, subject, report.versions)
        )
        return replace(entry, state="not needed", reason="it cannot harm this model") if is_spared else entry

    report, subject = covered(trainer), Subject.of(trainer)
    return replace(report, faults=tuple(map(for_the_model, report, registry.faults())))
