"""The test suites, and the environment that each runs in."""

import collections
import concurrent.futures
import functools
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from . import environments, passed, sample, unrun
from .stacks import MAIN, NEWEST, TODAY, WITH_TENSORS, Stack

_FLASH = {"extras": ("einops", "wheel", "psutil", "ninja"), "source_only": ("flash-attn==2.8.3",)}
_FOUR_BITS = ("bitsandbytes",)
_DEEPSPEED_NEEDS = ("hjson", "msgpack", "py-cpuinfo", "pydantic", "nvidia-ml-py")
_WITH_OWN_FLASH_FAULTS = (Stack("4.53.0"), Stack("4.55.0"))
_WITH_TENSORS = replace(WITH_TENSORS, latest_torch=True)
_WITH_VLLM = ("5.17.0+1.10.0@vllm", "5.27.1+1.20.0@vllm", "5.25.1+1.21.0@vllm")
_PATHS = {
    "core": ["tests/engine", "tests/cli", "tests/matrix", "tests/distribution"],
    "stack": ["tests/patches", "--ignore=tests/patches/test_contract.py"],
    "verify": ["tests/seams", "tests/verify", "tests/lab", "tests/preview"],
    "media": [f"tests/patches/images/test_{name}.py" for name in ("sources", "tickets", "tools")],
    "contract": ["tests/patches/test_contract.py"],
    "no_harm": ["tests/no_harm"],
    "runs": ["tests/runs"],
    "refusals": ["tests/patches/test_refusals.py", "tests/patches/test_left_alone.py"],
    "nearby": ["tests/patches/test_nearby_calls.py"],
    "balancing": ["tests/patches/runs/test_balancing.py"],
    "turns": ["tests/patches/rollouts/test_turn_ends.py", "tests/patches/test_refusals.py"],
    **{name: [f"tests/integrations/{name}"] for name in ("deepspeed", "flash", "liger", "video", "vllm")},
}


@dataclass(frozen=True)
class Suite:
    name: str
    stack: Stack | None = None
    extras: tuple[str, ...] = ()
    source_only: tuple[str, ...] = ()
    faults: tuple[str, ...] = ()
    """For the contract test: those to take. By default, all that the stack has."""

    def python(self) -> Path:
        return environments.build(self.stack, self.extras, self.source_only) if self.stack else environments.tools()


def _contracts(has_vllm: bool) -> list[Suite]:
    chosen = [(stack, faults) for stack, faults in sample.covering().items() if stack.has_vllm is has_vllm]
    return [Suite("contract", TODAY if own == NEWEST else own, faults=tuple(faults)) for own, faults in chosen]


def _on(stack: Stack) -> list[Suite]:
    if stack.has_vllm:
        return [Suite("vllm", stack), *(suite for suite in _contracts(has_vllm=True) if suite.stack == stack)]
    plain = [Suite(name, stack) for name in ("verify", "contract", "no_harm")]
    return [Suite("stack", stack, _FOUR_BITS), *plain, Suite("flash", stack, **_FLASH)]


def with_vllm() -> list[Suite]:
    """A fault of vLLM may show on none of the suite's own stacks."""
    return [*(Suite("vllm", Stack.parse(text)) for text in _WITH_VLLM), *_contracts(has_vllm=True)]


def with_deepspeed(stack: Stack, name: str = "deepspeed") -> Suite:
    """With a DeepSpeed of that stack's time."""
    version = {"4.49.0": "0.16.9", "4.57.6": "0.18.2"}.get(stack.transformers, "0.20.4")
    extras, source_only = _FLASH["extras"] + _DEEPSPEED_NEEDS, (*_FLASH["source_only"], f"deepspeed=={version}")
    return Suite(name, stack, extras + (environments.decoder(stack) if name in ("runs", "video") else ()), source_only)


def _place_with_slow_tests(suite: Suite) -> int:
    longest = ("no_harm", "stack", "verify", "runs", "deepspeed", "core", "contract")
    return longest.index(suite.name) if suite.name in longest else len(longest)


def default(everything: bool) -> list[Suite]:
    """The longest come first, so that the workers finish together. The first two install different torches."""
    _, last_of_4, older, oldest = MAIN
    in_ci = [
        Suite("stack", TODAY),
        Suite("stack", older, _FOUR_BITS),
        with_deepspeed(TODAY, "runs"),
        Suite("verify", TODAY),
        Suite("verify", older),
        Suite("core"),
        with_deepspeed(TODAY),
        with_deepspeed(last_of_4, "runs"),
        *_contracts(has_vllm=False),
        Suite("no_harm", TODAY),
        with_deepspeed(TODAY, "video"),
        Suite("media", _WITH_TENSORS),
        Suite("no_harm", last_of_4),
        *(Suite(name, oldest) for name in ("stack", "verify")),
        Suite("liger", TODAY, ("liger-kernel==0.8.7",)),
        Suite("liger", last_of_4, ("liger-kernel==0.6.4",)),  # it has Liger's loss, which TRL dropped in 1.14
        *(Suite("flash", stack, **_FLASH) for stack in (TODAY, *_WITH_OWN_FLASH_FAULTS)),
    ]
    others = [
        # Some refusals and nearby calls exist only on these.
        *(Suite("refusals", Stack(release)) for release in ("4.46.1", "5.20.1")),
        *(Suite("nearby", Stack.parse(text)) for text in ("4.56.2+0.23.1", "5.6.0")),
        Suite("balancing", Stack("5.17.0", "1.14.0")),
        Suite("turns", Stack("5.17.0", "1.10.0")),
        Suite("liger", Stack.parse("5.17.0+1.10.0@latest-torch"), ("liger-kernel==0.8.7",)),
        *(Suite(name, last_of_4, _FOUR_BITS) for name in ("stack", "verify")),
        *(Suite(name, _WITH_TENSORS) for name in ("stack", "verify", "no_harm")),
        with_deepspeed(_WITH_TENSORS, "runs"),
        *(with_deepspeed(stack, "video") for stack in (_WITH_TENSORS, last_of_4)),
        *map(with_deepspeed, (_WITH_TENSORS, last_of_4, Stack("4.49.0"))),
        *(Suite("no_harm", stack) for stack in (older, oldest)),
        *(Suite("flash", stack, **_FLASH) for stack in MAIN[1:]),
    ]
    return sorted(in_ci + others, key=_place_with_slow_tests) if everything else in_ci


def _run_suite(suite: Suite, with_slow: bool) -> tuple[bool, dict[str, Any]]:
    """Says whether it passed, and returns what became of each test."""
    started = time.monotonic()
    with tempfile.NamedTemporaryFile("r") as report:
        command = [str(suite.python()), "-m", "pytest", "-q", f"--outcomes={report.name}", *_PATHS[suite.name]]
        command += [f"--fault={name}" for name in suite.faults] + ([] if with_slow else ["-m", "not slow"])
        done = subprocess.run(
            command,
            text=True,
            env=environments.variables(stack=suite.stack),
            cwd=environments.ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        outcomes = json.loads(report.read() or "{}")
    took = f"{time.monotonic() - started:.0f} s with its environment"
    print(f"\n{suite.name} on {suite.stack or 'no torch'}, {took}\n{done.stdout.rstrip()}", flush=True)
    return done.returncode == 0, outcomes


def _run_unless_it_has_passed(suite: Suite) -> tuple[bool, dict[str, Any]]:
    if not suite.stack:  # the core suite also reads the docs
        return _run_suite(suite, with_slow=True)
    record, started = passed.record_of(repr(suite), unrun.files_in(_PATHS[suite.name])), time.monotonic()
    if record.exists():
        earlier = json.loads(record.read_text())
        print(f"\n{suite.name} on {suite.stack} has passed on these very files, in {earlier['seconds']} s", flush=True)
        return True, earlier["outcomes"]
    is_ok, outcomes = _run_suite(suite, with_slow=True)
    if is_ok and record == passed.record_of(repr(suite), unrun.files_in(_PATHS[suite.name])):
        record.parent.mkdir(exist_ok=True)
        record.with_suffix(".part").write_text(
            json.dumps({"seconds": round(time.monotonic() - started), "outcomes": outcomes})
        )
        record.with_suffix(".part").rename(record)
    return is_ok, outcomes


def unrun_tests(ran: Sequence[Suite], reports: Sequence[dict[str, Any]], is_whole: bool) -> list[str]:
    stacks_by_file = collections.defaultdict(list)
    for suite in [*default(everything=True), *with_vllm()]:
        for file in unrun.files_in(_PATHS[suite.name]):
            stacks_by_file[file].append(suite.stack)
    found = [f"{file} is in no suite" for file in sorted(unrun.files_in(["tests"]) - stacks_by_file.keys())]
    files = {file for suite in ran for file in unrun.files_in(_PATHS[suite.name])}
    return [*found, *unrun.complaints(reports, {file: stacks_by_file[file] for file in sorted(files)}, is_whole)]


def run(stacks: Sequence[Stack], everything: bool = False, only_vllm: bool = False) -> int:
    suites = [suite for stack in stacks for suite in _on(stack)] or (with_vllm() if only_vllm else default(everything))
    afresh = functools.partial(_run_suite, with_slow=only_vllm or bool(stacks))
    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        are_ok, reports = zip(*pool.map(_run_unless_it_has_passed if everything else afresh, suites), strict=True)
    failures = [f"{s.name} on {s.stack or 'no torch'}" for s, is_ok in zip(suites, are_ok, strict=True) if not is_ok]
    failures += [] if stacks else unrun_tests(suites, reports, is_whole=everything or only_vllm)
    for failure in failures:
        print(f"FAILED: {failure}")
    return int(bool(failures))
