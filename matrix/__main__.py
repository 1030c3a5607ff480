"""`python -m matrix`: run from the checkout, with any Python. The Makefile's targets call this."""

import argparse
import os
import sys

from . import benchmarks, between, bundle, census, environments, releases, suites
from .stacks import Stack


def _become(python: os.PathLike[str], *arguments: str, stack: Stack | None = None) -> int:
    """Unlike the tests and the matrix, these keep the caller's VLFIX variables and thread count."""
    own = {name: value for name, value in os.environ.items() if name.startswith("VLFIX")}
    os.execve(python, [str(python), *arguments], environments.variables(threads=None, stack=stack) | own)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m matrix")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="probe the stacks that have no result from the present code")
    run.add_argument("stacks", nargs="*", help="such as 4.53.2 or 4.53.2+0.20.0; all listed ones by default")
    run.add_argument("--all", action="store_true", help="also those that have one")
    run.add_argument("--fault", action="append", default=[], help="only this one's cell, on the stacks that are named")
    run.add_argument("--jobs", type=int)
    whole = commands.add_parser("runs", help="judge generated runs on a stack; `runs today --help` has the options")
    whole.add_argument("stack")
    whole.add_argument("arguments", nargs=argparse.REMAINDER)
    count = commands.add_parser(
        "census", help="take a GRPO step on each architecture that has no result from the present code"
    )
    count.add_argument("stacks", nargs="*")
    count.add_argument("--family", action="append", default=[], help="only this one, whatever its result")
    count.add_argument("--part", action="append", default=[], choices=census.PARTS, help="only this part of each entry")
    compare = commands.add_parser("between", help="take the popular families through every minor release")
    compare.add_argument("releases", nargs="*", help="only these of transformers, whatever their results")
    compare.add_argument("--family", action="append", default=[], help="only this one, whatever its result")
    commands.add_parser("add", help="list the releases that the index has gained")
    commands.add_parser("publish", help="write the generated docs from the results")
    commands.add_parser("check", help="fail unless every result comes from the present code")
    test = commands.add_parser("test", help="run the test suites, each in its own environment")
    test.add_argument("stacks", nargs="*", help="run the stack and flash suites on these instead")
    test.add_argument("--all", action="store_true", help="also run the tests marked slow")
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

    if options.command == "add":
        print("\n".join(map(str, releases.add_new())) or "No new releases.")
        return 0
    if options.command == "bundle":
        return bundle.build()
    if options.command == "bench":
        return benchmarks.run(options.names)
    if options.command == "test":
        return suites.run([Stack.parse(text) for text in options.stacks], options.all)
    if options.command == "runs":
        stack = Stack.parse(options.stack)
        return _become(
            suites.with_deepspeed(stack, "runs").python(), "-m", "matrix.runs", *options.arguments, stack=stack
        )
    if options.command == "python" and options.stack != "tools":
        stack = Stack.parse(options.stack)
        return _become(environments.build(stack), *options.arguments, stack=stack)
    tools = environments.tools()
    if options.command == "python":
        return _become(tools, *options.arguments)
    if sys.prefix != str(tools.parent.parent):  # the rest reads the fault records, which need `packaging`
        return _become(tools, "-m", "matrix", *sys.argv[1:])
    if options.command == "publish":
        from .publish import publish

        return publish()
    if options.command == "census":
        return census.run([Stack.parse(text) for text in options.stacks], options.family, options.part)
    if options.command == "between":
        return between.run(options.releases, options.family)
    if options.command == "check":
        from .publish import check

        return check()
    from .runner import run as run_stacks

    stacks, named = releases.listed(), [Stack.parse(text) for text in options.stacks]
    chosen = [
        match
        for stack in named
        for match in [s for s in stacks if s == stack or (not stack.trl and str(stack) == s.transformers)] or [stack]
    ]
    return run_stacks(chosen or stacks, options.all or bool(named), options.jobs, options.fault)


sys.exit(main())
