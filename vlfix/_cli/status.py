"""`vlfix status`."""

import argparse
import json
import shutil
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import vlfix
from vlfix import _settings
from vlfix._advice import harms, measured
from vlfix._cli import verdict
from vlfix._cli.exits import HEALTHY, cannot_run, lacks_libraries
from vlfix._engine import registry, selection
from vlfix._engine.records import Fault
from vlfix._engine.report import Report, describe_stack
from vlfix._lab.doctor import test_bench
from vlfix._seams.trainers.specs import RESUMING, SEVERAL_RANKS, VLLM

_HEADINGS = {
    "wrong": "Silent: the run goes on, and trains on wrong numbers",
    "guard": "Inputs that cannot be made right: vlfix names the cause",
    "crash": "Crashes",
    "waste": "Right, but slow",
}
_ONLY_WITH = {
    RESUMING: "Only when a checkpoint is loaded",
    SEVERAL_RANKS: "Only on several GPUs, or with DeepSpeed or FSDP",
    VLLM: "Only with vLLM",
}


def _print_list(heading: str, faults: Sequence[Fault], text: Callable[[Fault], str]) -> None:
    if not faults:
        return
    indent = 4 + max(len(fault.id) for fault in faults)
    width = max(shutil.get_terminal_size((120, 24)).columns, indent + 30)
    print(f"\n{heading}:")
    for fault in faults:
        label = f"  {fault.id}".ljust(indent)
        print(textwrap.fill(text(fault), width, initial_indent=label, subsequent_indent=" " * indent))


def _print_the_list(faults: list[Fault], report: Report, model: dict[str, Any]) -> None:
    def told(fault: Fault) -> str:
        return f"{fault.trigger} {fault.effect}"

    print(f"\n{len(faults)} known faults can harm this {model['family']} model on this stack.")
    ordinary = [fault for fault in faults if harms.meets_any_run(fault, report.versions)]
    _print_list("In an ordinary GRPO run", ordinary, told)
    others = [fault for fault in faults if fault not in ordinary]
    for kind, heading in _HEADINGS.items():
        _print_list(heading, [f for f in others if f.kind == kind and f.feature not in _ONLY_WITH], told)
    for feature, heading in _ONLY_WITH.items():
        _print_list(heading, [fault for fault in others if fault.feature == feature], told)


def _about_the_model(options: argparse.Namespace, report: Report) -> tuple[list[Fault], dict[str, Any]]:
    from vlfix._advice import loading

    subject, remark = loading.subject_of(loading.read(options.model, options.trust_remote_code))
    faults = [fault for fault in harms.on_the_stack(report) if harms.can_harm(fault, subject, report.versions)]
    faults = [harms.for_the_model(fault, subject) for fault in faults]
    faults.sort(key=lambda fault: (not harms.meets_a_stock_run(fault, report.versions), bool(fault.feature)))
    standing, stacks = measured.standing(harms.family_of(subject), report.versions)
    model = {"family": subject.model.config.model_type, "standing": standing, "stacks": stacks, "remark": remark}
    return faults, model | {"ordinary_run": verdict.of_an_ordinary_run(faults, report.versions)}


def _as_json(report: Report, present: list[Fault], model: dict[str, Any] | None) -> str:
    record = report.as_dict()
    by_id = {fault.id: fault for fault in present}
    for entry, known in zip(record["faults"], registry.faults(), strict=True):
        fault = by_id.get(known.id, known)
        entry |= {"present": fault.id in by_id, "kind": fault.kind, "trigger": fault.trigger, "feature": fault.feature}
        entry |= {"setting": fault.setting, "effect": fault.effect, "remedy": fault.remedy}
    if model:
        places = {fault.id: place for place, fault in enumerate(present)}
        record["faults"].sort(key=lambda entry: places.get(entry["id"], len(places)))
    return json.dumps(record | ({"model": model} if model else {}), indent=2)


def show_status(options: argparse.Namespace) -> int:
    report = selection.status()
    skipped = _settings.skipped_ids([fault.id for fault in report])
    entries = [
        replace(f, reason="named in VLFIX_SKIP") if f.id in skipped and f.state == "skipped" else f for f in report
    ]
    report = replace(report, faults=tuple(entries))
    present, model = harms.on_the_stack(report), None
    if options.model is not None:
        if problem := lacks_libraries("--model builds the model without its weights", "torch", "transformers"):
            return cannot_run(options, problem)
        with test_bench():
            from vlfix._advice.loading import NoModel

            try:
                present, model = _about_the_model(options, report)
            except NoModel as error:
                problem = str(error)
        if problem:
            return cannot_run(options, problem)
    if options.json:
        print(_as_json(report, present, model))
        return HEALTHY
    print(f"vlfix {vlfix.__version__} on {describe_stack(report)}")
    for problem in sorted({fault.reason for fault in report if fault.state == "failed"}):
        print(f"Cannot tell: {problem}")
    if model:
        print(*verdict.lines(present, report, model), sep="\n")
        if options.all:
            _print_the_list(present, report, model)
    elif present:
        known = sum(fault.kind != "speed-up" for fault in registry.faults())
        print(f"\nThis stack has {len(present)} of the {known} known faults. Most touch only some models or settings.")
        for kind, heading in _HEADINGS.items():
            _print_list(heading, [fault for fault in present if fault.kind == kind], lambda fault: fault.effect)
        print(
            "\nvlfix.apply() or VLFIX=1 patches them. `vlfix status --model PATH` lists those that can harm your model."
        )
    if left := [fault.id for fault in present if fault.id in skipped]:
        print(f"VLFIX_SKIP is set, so these will not be patched: {', '.join(left)}.")
    if _settings.is_switched_off():
        print("VLFIX=0 is set, so nothing will be patched.")
    return HEALTHY
