"""The `vlfix` command."""

import argparse
import os
import sys
from collections.abc import Sequence

import vlfix
from vlfix import _settings
from vlfix._cli.doctor import run_doctor
from vlfix._cli.explain import run_explain
from vlfix._cli.status import show_status
from vlfix._cli.steps import show_steps


def main(arguments: Sequence[str] | None = None) -> int:
    _settings.Startup.is_armed = False  # the commands look at the stock libraries first
    parser = argparse.ArgumentParser(prog="vlfix", description="Correct GRPO training for vision-language models.")
    parser.add_argument("--version", action="version", version=f"vlfix {vlfix.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    status = commands.add_parser("status", help="list the faults that the installed releases have")
    status.add_argument("--all", action="store_true", help="with --model, list each fault after the verdict")
    status.set_defaults(run=show_status)
    doctor = commands.add_parser("doctor", help="measure each fault here, stock and patched")
    doctor.add_argument("faults", nargs="*", metavar="FAULT", help="fault ids; all by default")
    doctor.set_defaults(run=run_doctor)
    explain = commands.add_parser("explain", help="name the fault behind a traceback or a log, or describe one")
    explain.add_argument("file", nargs="?", default="-", metavar="FILE_OR_ID", help="standard input by default")
    explain.set_defaults(run=run_explain)
    steps = commands.add_parser("steps", help="print the fixes at one seam, in the order in which they run")
    steps.add_argument("seam", nargs="?", metavar="SEAM", help="such as scoring or forward; without it, all are listed")
    steps.set_defaults(run=show_steps, json=False)
    for command in (status, doctor):
        command.add_argument("--model", metavar="PATH_OR_ID", help="answer for this model; no weight is read")
        command.add_argument("--trust-remote-code", action="store_true", help="run the code that comes with it")
    for command in (status, doctor, explain):
        command.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args(arguments)
    _settings.complain_of_unknown_variables()
    try:
        code = int(options.run(options))
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has had enough. Python would flush again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return code
