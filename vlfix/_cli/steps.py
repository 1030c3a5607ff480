"""`vlfix steps`: the fixes at one seam, in the order in which they run."""

import argparse
import inspect
from collections import defaultdict
from collections.abc import Callable

from vlfix._cli.exits import HEALTHY, cannot_run
from vlfix._engine import registry
from vlfix._engine.records import PHASES, EachClass, Wrap
from vlfix._seams.trainers.binding import AtTrainer

_MOST_NAMED = 3


def seams() -> dict[str, list[tuple[str, Wrap | EachClass]]]:
    """Returns each seam's fixes, with their faults' ids. A seam is named for a trainer's step, or for its method."""
    found = defaultdict(list)
    for fault in registry.faults():
        for fix in fault.fixes:
            for target in fix.targets():
                method = target.method if isinstance(target, EachClass) else target.target.replace(":", ".")
                found[fix.step if isinstance(fix, AtTrainer) else method.rpartition(".")[2]].append((fault.id, target))
    return dict(found)


def _print_steps(fixes: list[tuple[str, Wrap | EachClass]]) -> None:
    for phase in PHASES:
        steps: dict[Callable[..., object], tuple[int, set[str]]] = {}
        # Two seams may have a method of one name, as a model and vLLM have `generate`.
        for fault_id, fix in sorted(fixes, key=lambda pair: (type(pair[1].place).__name__, pair[1].place)):
            if function := getattr(fix, phase):
                steps.setdefault(inspect.unwrap(function), (fix.place, set()))[1].add(fault_id)
        for function, (place, ids) in steps.items():
            named = f"{type(place).__name__.removeprefix('At')}.{getattr(place, 'name', '')}" if place else "-"
            faults = ", ".join(sorted(ids)) if len(ids) <= _MOST_NAMED else f"{len(ids)} faults"
            print(f"{phase:8} {named:30} {function.__module__.removeprefix('vlfix.')}:{function.__name__} ({faults})")


def show_steps(options: argparse.Namespace) -> int:
    found = seams()
    if options.seam is None:
        print(*sorted(found), sep="\n")
    elif options.seam in found:
        _print_steps(found[options.seam])
    else:
        return cannot_run(options, f"there is no seam named {options.seam!r}. `vlfix steps` lists them.")
    return HEALTHY
