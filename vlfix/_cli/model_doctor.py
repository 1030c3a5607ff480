"""`vlfix doctor --model`."""

import argparse
import json
import sys
from typing import Any

import vlfix
from vlfix._cli.exits import HEALTHY, STILL_WRONG, cannot_run, lacks_libraries
from vlfix._engine import selection
from vlfix._engine.releases import matches
from vlfix._engine.report import describe_stack
from vlfix._engine.stack import detect
from vlfix._lab.doctor import hardware, test_bench
from vlfix._lab.verdicts import BAD, RIGHT


def _print_table(cases: dict[str, dict[str, Any]]) -> None:
    print(f"{'case':18}{'stock':16}patched")
    for name, case in cases.items():
        print(f"{name:18}{case['stock']:16}{case['patched']}")
    print()
    for name, case in cases.items():
        for side in ("stock", "patched"):
            if detail := case.get(f"{side} detail"):
                print(f"{name}, {side}: {detail}")


def run_on_a_model(options: argparse.Namespace) -> int:
    if options.faults:
        return cannot_run(options, "--model takes a whole step, not a fault's probe. Give fault ids or --model.")
    if problem := lacks_libraries("--model takes a GRPO step", "torch", "transformers", "trl"):
        return cannot_run(options, problem)
    if not matches({"trl": ">=0.20"}, detect()):
        return cannot_run(options, "--model takes a GRPO step on images, which needs TRL 0.20 or later.")
    print("Importing torch and transformers", file=sys.stderr, flush=True)
    with test_bench():
        from vlfix._advice import loading

        try:
            saved = loading.read(options.model, options.trust_remote_code)
            from vlfix._advice.own_step import take_steps

            cases, not_tried = take_steps(saved, lambda label: print(label, file=sys.stderr, flush=True))
        except loading.NoModel as error:
            problem = str(error)
    if problem:
        return cannot_run(options, problem)
    report, verdicts = selection.status(), {case["patched"] for case in cases.values()}
    is_healthy = RIGHT in verdicts and verdicts.isdisjoint(BAD)
    if options.json:
        record = {"versions": report.versions, "untested": report.untested, "hardware": hardware(), "ok": is_healthy}
        # A step's name is part of the JSON format, which says "pictures".
        steps = [{"name": name.replace("image", "picture")} | case for name, case in cases.items()]
        record |= {"model": {"family": saved.config.model_type}, "steps": steps, "not_tried": not_tried}
        print(json.dumps(record, indent=2))
    else:
        print(f"vlfix {vlfix.__version__} on {describe_stack(report)}; {hardware()}")
        print(f"A small copy of this {saved.config.model_type} model, against one sample at a time:\n")
        _print_table(cases)
        print(*(f"Not tried: {name}; {reason}." for name, reason in not_tried.items()), sep="\n")
        print(
            "With vlfix, no step is wrong."
            if is_healthy
            else "Even with vlfix, this model does not train correctly here."
        )
    return HEALTHY if is_healthy else STILL_WRONG
