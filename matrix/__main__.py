"""`python -m matrix`: run from the checkout, with any Python. The Makefile's targets call this."""

import argparse
import os
import sys
from dataclasses import replace

from . import bundle, environments
from .stacks import TODAY, Stack, listed


def _become(python: os.PathLike[str], *arguments: str, stack: Stack | None = None) -> int:
    """Unlike the tests and the matrix, these keep the caller's VLFIX variables and thread count."""
    own = {name: value for name, value in os.environ.items() if name.startswith("VLFIX")}
    os.execve(python, [str(python), *arguments], environments.variables(threads=None, stack=stack) | own)


def _listed_as(text: str) -> list[Stack]:
    """A release of transformers stands for each of its stacks, and a pair for itself with any PEFT."""
    named = Stack.parse(text)
    found = [
        each for each in (*listed(), TODAY) if named in (each, replace(each, peft=None)) or each.transformers == text
    ]
    if not found:
        raise SystemExit(f"matrix/stacks.txt does not list {text}. Add it there first.")
    return found


def _with_the_registry(options: argparse.Namespace) -> int:
    from . import audit, benchmarks, evidence, pages, releases, suites

    if options.command == "bench":
        return benchmarks.run(options.names)
    if options.command == "test":
        return suites.run([Stack.parse(text) for text in options.stacks], options.all, options.vllm)
    if options.command == "runs":
        stack = Stack.parse(options.stack)
        python = suites.with_deepspeed(stack, "runs").python()
        return _become(python, "-m", "matrix.runs", *options.arguments, stack=stack)
    if options.command == "check":
        return audit.check()
    if options.command == "new-releases":
        return releases.add_and_run()
    status = 0
    if options.command == "evidence":
        status = evidence.gather([s for text in options.stacks for s in _listed_as(text)], options.only, options.jobs)
    pages.publish()
    return status


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m matrix")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("evidence", help="run the cells that are due, and write the docs")
    run.add_argument("stacks", nargs="*", help="such as 4.53.2 or 4.53.2+0.20.0: run these, whether due or not")
    run.add_argument("--only", action="append", default=[], help="run this kind, fault or family, whether due or not")
    run.add_argument("--jobs", type=int)
    whole = commands.add_parser("runs", help="judge generated runs on a stack; `runs today --help` has the options")
    whole.add_argument("stack")
    whole.add_argument("arguments", nargs=argparse.REMAINDER)
    commands.add_parser("new-releases", help="list the index's new releases, run what is due, and say what differs")
    commands.add_parser("publish", help="write the generated docs from the results")
    commands.add_parser("check", help="fail unless every cell is there, is of the present code, and passes")
    test = commands.add_parser("test", help="run the test suites, each in its own environment")
    test.add_argument("stacks", nargs="*", help="run the stack and flash suites on these instead")
    test.add_argument("--all", action="store_true", help="also run the tests marked slow")
    test.add_argument("--vllm", action="store_true", help="run the suites that need vLLM instead")
    bench = commands.add_parser("bench", help="run the benchmarks; the machine should be idle")
    bench.add_argument("names", nargs="*", help="only those whose name holds one of these")
    commands.add_parser("bundle", help="build dist/gpu-bundle")
    commands.add_parser("rehearse", help="run that bundle on the CPU; further arguments go to its `run`")
    python = commands.add_parser("python", help="run a stack's Python, or with `tools` the one that has ruff and mypy")
    python.add_argument("stack")
    python.add_argument("arguments", nargs=argparse.REMAINDER)
    if sys.argv[1:2] == ["rehearse"]:
        return bundle.rehearse(sys.argv[2:])
    options = parser.parse_args()

    if options.command == "bundle":
        return bundle.build()
    if options.command == "python" and options.stack != "tools":
        stack = Stack.parse(options.stack)
        return _become(environments.build(stack), *options.arguments, stack=stack)
    tools = environments.tools()
    if options.command == "python":
        return _become(tools, *options.arguments)
    if sys.prefix != str(tools.parent.parent):  # the rest reads the fault records, which need `packaging`
        return _become(tools, "-m", "matrix", *sys.argv[1:])
    return _with_the_registry(options)


sys.exit(main())
